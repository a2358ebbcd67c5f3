//! A daemon for the channels' unit tests. Words in a message choose its answer, and it records what it is told.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use guard_engine::json::Json;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::client::{DEADLINE, DaemonClient};

pub struct Scripted {
    folder: TempDir,
    heard: Receiver<Value>,
}

impl Scripted {
    pub fn audit() -> Self {
        let folder = TempDir::new().unwrap();
        let listener = UnixListener::bind(folder.path().join("socket")).unwrap();
        let (record, heard) = mpsc::channel();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let record = record.clone();
                thread::spawn(move || serve(&stream.unwrap(), &record));
            }
        });
        Self { folder, heard }
    }

    pub fn enforce() -> Self {
        let daemon = Self::audit();
        fs::write(daemon.folder.path().join("enforce"), "").unwrap();
        daemon
    }

    pub fn dead(self) -> Self {
        fs::remove_file(self.folder.path().join("socket")).unwrap();
        self
    }

    pub fn client(&self) -> DaemonClient {
        self.client_with(DEADLINE)
    }

    pub fn client_with(&self, deadline: Duration) -> DaemonClient {
        DaemonClient::at(
            self.folder.path().join("socket"),
            self.folder.path().join("enforce"),
            deadline,
        )
    }

    /// The messages since the last look.
    pub fn heard(&self) -> Vec<Value> {
        self.heard.try_iter().collect()
    }

    pub fn heard_types(&self) -> Vec<String> {
        self.heard().iter().map(|message| message["type"].as_str().unwrap().into()).collect()
    }
}

fn serve(mut stream: &UnixStream, record: &Sender<Value>) {
    for line in BufReader::new(stream).lines().map_while(Result::ok) {
        let message = Json::parse(&line).unwrap();
        let (content, message) = (message.root().get("content"), message.root().to_value());
        let answer = answer(&message, &content.map(|it| it.to_string()).unwrap_or_default());
        _ = record.send(message);
        if !line.contains("K_SILENCE") {
            _ = writeln!(stream, "{answer}");
        }
        if line.contains("K_HANG_UP") {
            return;
        }
    }
}

fn answer(message: &Value, content: &str) -> Value {
    match message["type"].as_str().unwrap() {
        "call" => {
            let blocked = message["arguments"].to_string().contains("K_DENY");
            json!({"ok": true, "verdict": "note", "blocked": blocked, "story": "s1", "reason": "REASON"})
        }
        "result" => {
            let mut answer = json!({"ok": true, "reflection": "", "action": "", "manifest_digest": "", "withheld": false});
            if content.contains("K_HOLD") {
                answer["withheld"] = true.into();
                answer["content"] = "NOTICE".into();
                answer["story"] = "s2".into();
            } else if content.contains("K_MARK") {
                answer["content"] =
                    Json::parse(&content.replace("K_MARK", "<m>")).unwrap().root().to_value();
            }
            if content.contains("K_EFFECT") {
                answer["denied_effects"] = "DENIED".into();
            }
            answer
        }
        _ => json!({"ok": true}),
    }
}
