//! Servers on loopback for agents to reach.

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;

/// Listens on every loopback address, IPv4 and IPv6, and echoes. Returns the port.
pub fn echo() -> Result<u16> {
    let listener = TcpListener::bind("[::]:0")?;
    let port = listener.local_addr()?.port();
    thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            thread::spawn(move || io::copy(&mut &connection, &mut &connection));
        }
    });
    Ok(port)
}

/// Gives a name's addresses.
pub type Zone = fn(&str) -> Vec<IpAddr>;

/// A name server on UDP and TCP. Its answers lead through an alias and live for one second.
pub struct NameServer {
    asked: Arc<Mutex<Vec<String>>>,
}

impl NameServer {
    pub fn start(address: &str, zone: Zone) -> Result<Self> {
        let asked = Arc::new(Mutex::new(Vec::new()));
        let (udp, tcp) = (UdpSocket::bind((address, 53))?, TcpListener::bind((address, 53))?);
        let log = Arc::clone(&asked);
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Ok((length, sender)) = udp.recv_from(&mut query) {
                let _ =
                    answer(&query[..length], zone, &log).map(|answer| udp.send_to(&answer, sender));
            }
        });
        let log = Arc::clone(&asked);
        thread::spawn(move || {
            for stream in tcp.incoming().flatten() {
                let log = Arc::clone(&log);
                thread::spawn(move || answer_stream(stream, zone, &log));
            }
        });
        Ok(Self { asked })
    }

    pub fn was_asked(&self, name: &str) -> bool {
        self.asked.lock().is_ok_and(|asked| asked.iter().any(|known| known == name))
    }
}

fn answer_stream(mut stream: TcpStream, zone: Zone, log: &Mutex<Vec<String>>) -> Option<()> {
    loop {
        let mut length = [0; 2];
        stream.read_exact(&mut length).ok()?;
        let mut query = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut query).ok()?;
        let answer = answer(&query, zone, log)?;
        stream.write_all(&[&(answer.len() as u16).to_be_bytes()[..], &answer].concat()).ok()?;
    }
}

fn answer(query: &[u8], zone: Zone, log: &Mutex<Vec<String>>) -> Option<Vec<u8>> {
    const ALIAS: &[u8] = b"\x04edge\x03cdn\x04test\0";
    let (mut labels, mut at) = (Vec::new(), 12);
    while let length @ 1.. = usize::from(*query.get(at)?) {
        labels.push(String::from_utf8_lossy(query.get(at + 1..at + 1 + length)?).to_lowercase());
        at += 1 + length;
    }
    let (name, kind) = (labels.join("."), *query.get(at + 2)?);
    let record = |owner: &[u8], kind: u8, data: &[u8]| {
        [owner, &[0, kind, 0, 1, 0, 0, 0, 1, 0, data.len() as u8], data].concat()
    };
    // A resolver may ask for the alias itself.
    let mut records =
        Vec::from_iter((name != "edge.cdn.test").then(|| record(b"\xc0\x0c", 5, ALIAS)));
    records.extend(zone(&name).into_iter().filter_map(|address| match (address, kind) {
        (IpAddr::V4(address), 1) => Some(record(ALIAS, kind, &address.octets())),
        (IpAddr::V6(address), 28) => Some(record(ALIAS, kind, &address.octets())),
        _ => None,
    }));
    log.lock().ok()?.push(name);
    Some(
        [
            &query[..2],
            &[0x81, 0x80, 0, 1, 0, records.len() as u8, 0, 0, 0, 0],
            query.get(12..at + 5)?,
            &records.concat(),
        ]
        .concat(),
    )
}
