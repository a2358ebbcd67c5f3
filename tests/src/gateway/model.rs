//! A model server on loopback that gives the replies it was told to, and keeps the requests.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Api, Turn};

pub enum Reply {
    /// In the API and the manner that the request asks for.
    Turn(Turn),
    /// Streams this, waits for the receiver, then streams the rest.
    Paused(String, Receiver<()>, String),
    /// Starts a stream with this, then closes the connection.
    Events(String),
    /// The whole HTTP response.
    Raw(String),
}

pub struct Request {
    pub path: String,
    pub headers: HashMap<String, String>,
    pub body: String,
}

pub struct Model {
    pub url: String,
    replies: Sender<Reply>,
    requests: Receiver<Request>,
}

impl Model {
    pub fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let url = format!("http://{}", listener.local_addr()?);
        let ((replies, script), (seen, requests)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                if let Err(error) = serve(connection, &script, &seen) {
                    eprintln!("model server: {error:#}");
                }
            }
        });
        Ok(Self { url, replies, requests })
    }

    pub fn will(&self, reply: Reply) -> Result<()> {
        self.replies.send(reply).ok().context("the model server stopped")
    }

    /// The requests since the last time this was asked.
    pub fn requests(&self) -> Vec<Request> {
        self.requests.try_iter().collect()
    }
}

fn serve(
    mut connection: TcpStream,
    script: &Receiver<Reply>,
    seen: &Sender<Request>,
) -> Result<()> {
    const STREAM: &str =
        "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: text/event-stream\r\n\r\n";
    let request = read(&connection)?;
    let api = Api::ALL.into_iter().find(|api| request.path.starts_with(api.path()));
    let streamed =
        serde_json::from_str::<Value>(&request.body).is_ok_and(|it| it["stream"] == true);
    seen.send(request)?;
    let response = match script.try_recv().context("the script has no more replies")? {
        Reply::Turn(turn) if streamed => {
            format!("{STREAM}{}", api.context("not a model endpoint")?.events(&turn).concat())
        }
        Reply::Turn(turn) => format!(
            "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: application/json\r\n\r\n{:#}",
            api.context("not a model endpoint")?.whole(&turn)
        ),
        Reply::Paused(first, resume, rest) => {
            connection.write_all(format!("{STREAM}{first}").as_bytes())?;
            resume.recv()?;
            rest
        }
        Reply::Events(events) => format!("{STREAM}{events}"),
        Reply::Raw(response) => response,
    };
    Ok(connection.write_all(response.as_bytes())?)
}

fn read(connection: &TcpStream) -> Result<Request> {
    let mut reader = BufReader::new(connection);
    let mut lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let path = lines.next().and_then(|line| Some(line.split(' ').nth(1)?.to_owned()));
    let headers: HashMap<_, _> = lines
        .filter_map(|line| line.split_once(": ").map(|(name, value)| (name.into(), value.into())))
        .collect();
    let length = headers.get("content-length").map_or(Ok(0), |length: &String| length.parse())?;
    let mut body = String::new();
    reader.take(length).read_to_string(&mut body)?;
    Ok(Request { path: path.context("no request line")?, headers, body })
}
