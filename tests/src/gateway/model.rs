//! A model server on loopback that gives the replies it was told to, and keeps the requests.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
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
    script: Arc<Mutex<VecDeque<Reply>>>,
    requests: Receiver<Request>,
}

impl Model {
    pub fn start() -> Result<Self> {
        Self::answering(|_| None)
    }

    /// `rule` is asked first. It suits a client whose requests come in no fixed order.
    pub fn answering(rule: impl Fn(&Request) -> Option<Reply> + Send + 'static) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let url = format!("http://{}", listener.local_addr()?);
        let (script, (seen, requests)) = (Arc::<Mutex<VecDeque<_>>>::default(), mpsc::channel());
        let replies = Arc::clone(&script);
        thread::spawn(move || {
            let next =
                |request: &Request| rule(request).or_else(|| replies.lock().ok()?.pop_front());
            for connection in listener.incoming().flatten() {
                if let Err(error) = serve(connection, &next, &seen) {
                    eprintln!("model server: {error:#}");
                }
            }
        });
        Ok(Self { url, script, requests })
    }

    pub fn will(&self, reply: Reply) -> Result<()> {
        self.script.lock().ok().context("the model server stopped")?.push_back(reply);
        Ok(())
    }

    pub fn forget_script(&self) {
        self.script.lock().into_iter().for_each(|mut script| script.clear());
    }

    /// The requests since the last time this was asked.
    pub fn requests(&self) -> Vec<Request> {
        self.requests.try_iter().collect()
    }
}

fn serve(
    mut connection: TcpStream,
    next: &dyn Fn(&Request) -> Option<Reply>,
    seen: &Sender<Request>,
) -> Result<()> {
    const STREAM: &str =
        "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: text/event-stream\r\n\r\n";
    let request = read(&connection)?;
    let api = Api::of(&request.path);
    let streamed = request.path.contains("stream")
        || serde_json::from_str::<Value>(&request.body).is_ok_and(|it| it["stream"] == true);
    let (reply, is_bedrocks) = (next(&request), request.path.ends_with("-response-stream"));
    seen.send(request)?;
    let response = match reply.context("the script has no more replies")? {
        Reply::Turn(turn) if is_bedrocks => {
            let head = STREAM.replace("text/event-stream", "application/vnd.amazon.eventstream");
            let events = Api::Messages.events(&turn);
            let chunks =
                events.iter().filter_map(|it| it.split_once("data: ")).map(|it| amazon_chunk(it.1));
            return Ok(connection.write_all(&Vec::from_iter(
                head.into_bytes().into_iter().chain(chunks.flatten()),
            ))?);
        }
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

/// One event in Amazon's binary form.
fn amazon_chunk(event: &str) -> Vec<u8> {
    let headers = b"\x0d:message-type\x07\x00\x05event\x0b:event-type\x07\x00\x05chunk";
    let payload = format!(r#"{{"bytes":"{}"}}"#, BASE64_STANDARD.encode(event));
    let lengths = [16 + headers.len() + payload.len(), headers.len()];
    let mut message = lengths.map(|it| (it as u32).to_be_bytes()).concat();
    for part in [&[headers, payload.as_bytes()].concat()[..], &[]] {
        let mut checksum = flate2::Crc::new();
        checksum.update(&message);
        message.extend(checksum.sum().to_be_bytes().iter().chain(part));
    }
    message
}

fn read(connection: &TcpStream) -> Result<Request> {
    let mut reader = BufReader::new(connection);
    let mut lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let path = lines.next().and_then(|line| Some(line.split(' ').nth(1)?.to_owned()));
    let headers: HashMap<_, _> = lines
        .filter_map(|line| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
        })
        .collect();
    let length = headers.get("content-length").map_or(Ok(0), |length: &String| length.parse())?;
    let mut body = String::new();
    reader.take(length).read_to_string(&mut body)?;
    Ok(Request { path: path.context("no request line")?, headers, body })
}
