//! Does one thing to the host for each step that it is given, so that tests can see what the kernel makes of it.
//!
//! With arguments, it takes them as one step and exits 1 if that fails. Without, it reads a JSON array a line, and answers
//! each with `{"Ok": output}` or `{"Err": cause}`.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{self, UnixDatagram, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use guard_tests::servers::NameServer;
use rustix::fs::{CWD, Mode, OFlags, RenameFlags};
use rustix::net::{AddressFamily, SendFlags, SocketType, ipproto};
use serde_json::{Value, json};

#[derive(Default)]
struct Actor {
    daemon: Option<BufReader<UnixStream>>,
    connections: Vec<TcpStream>,
}

fn main() -> Result<ExitCode> {
    let mut actor = Actor::default();
    let arguments: Vec<String> = env::args().skip(1).collect();
    if !arguments.is_empty() {
        return Ok(match actor.step(&arguments) {
            Ok(output) => write!(io::stdout(), "{output}").map(|()| ExitCode::SUCCESS)?,
            Err(error) => writeln!(io::stderr(), "{error:#}").map(|()| ExitCode::FAILURE)?,
        });
    }
    for line in io::stdin().lines() {
        let outcome = actor.step(&serde_json::from_str::<Vec<String>>(&line?)?);
        writeln!(io::stdout(), "{}", json!(outcome.map_err(|error| format!("{error:#}"))))?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Actor {
    fn step(&mut self, step: &[String]) -> Result<String> {
        let words: Vec<&str> = step.iter().map(String::as_str).collect();
        match words[..] {
            ["pid"] => return Ok(std::process::id().to_string()),
            ["say", message] => return self.say(message),
            ["hook", client, event] => {
                let (input, mut pipe) = io::pipe()?;
                pipe.write_all(event.as_bytes())?;
                drop(pipe);
                let output =
                    Command::new("turnguard").args(["hook", client]).stdin(input).output()?;
                ensure!(output.status.success(), "{output:?}");
                return Ok(String::from_utf8(output.stdout)?);
            }
            ["read", path] => return Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned()),
            ["run", program, ref arguments @ ..] => {
                return run(Command::new(program).args(arguments));
            }
            ["hammer", path, times] => {
                return Ok((0..times.parse()?)
                    .filter(|_: &u32| File::open(path).is_ok())
                    .count()
                    .to_string());
            }
            ["count", times, ..] => {
                let passed = (0..times.parse()?).filter(|_: &u32| self.step(&step[2..]).is_ok());
                return Ok(passed.count().to_string());
            }
            ["in-thread", ..] => {
                let outcome = thread::scope(|scope| scope.spawn(|| self.step(&step[1..])).join());
                return outcome.ok().context("no thread")?;
            }
            ["exchange", one, other] => {
                rustix::fs::renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?
            }
            ["read-each", prefix, count] => {
                return Ok((0..count.parse()?)
                    .filter(|n: &u32| File::open(format!("{prefix}{n}")).is_ok())
                    .count()
                    .to_string());
            }
            ["read-deep", top, depth, name] => drop(rustix::fs::openat(
                descend(top, depth.parse()?)?,
                name,
                OFlags::RDONLY,
                Mode::empty(),
            )?),
            ["create-deep", top, depth, name] => drop(rustix::fs::openat(
                descend(top, depth.parse()?)?,
                name,
                OFlags::CREATE,
                Mode::RUSR,
            )?),
            ["append", path] => OpenOptions::new().append(true).open(path)?.write_all(b"more\n")?,
            ["create", path] => fs::write(path, "new\n")?,
            ["open-truncating", path] => {
                drop(rustix::fs::open(path, OFlags::RDONLY | OFlags::TRUNC, Mode::empty())?)
            }
            ["mkdir", path] => fs::create_dir(path)?,
            ["unlink", path] => fs::remove_file(path)?,
            ["rmdir", path] => fs::remove_dir(path)?,
            ["chmod", path] => fs::set_permissions(path, fs::Permissions::from_mode(0o700))?,
            ["rename", from, to] => fs::rename(from, to)?,
            ["link", from, to] => fs::hard_link(from, to)?,
            ["symlink", from, to] => symlink(from, to)?,
            ["exec-from-thread", program, ref arguments @ ..] => {
                bail!(
                    thread::scope(|scope| scope
                        .spawn(|| Command::new(program).args(arguments).exec())
                        .join())
                    .ok()
                    .context("no thread")?
                )
            }
            ["exec-from-memory", program] => {
                let mut memory = File::from(rustix::fs::memfd_create(
                    "program",
                    rustix::fs::MemfdFlags::empty(),
                )?);
                memory.write_all(&fs::read(program)?)?;
                return run(&mut Command::new(format!(
                    "/proc/self/fd/{}",
                    std::os::fd::AsRawFd::as_raw_fd(&memory)
                )));
            }
            ["resolve", name] => drop((name, 0).to_socket_addrs()?),
            ["connect", address] => self.connections.push(TcpStream::connect(address)?),
            ["echo"] => {
                let connection = self.connections.first_mut().context("not connected")?;
                connection.write_all(b"x")?;
                connection.read_exact(&mut [0])?;
            }
            ["connect-to-self"] => drop(
                TcpListener::bind("127.0.0.1:0")
                    .and_then(|listener| TcpStream::connect(listener.local_addr()?))?,
            ),
            ["fast-open", address] => {
                let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
                let flags = SendFlags::from_bits_retain(libc::MSG_FASTOPEN.cast_unsigned());
                rustix::net::sendto(socket, b"x", flags, &address.parse::<SocketAddr>()?)?;
            }
            ["send", address] => drop(
                datagram_socket(address)
                    .and_then(|(socket, address)| Ok(socket.send_to(b"x", address)?))?,
            ),
            ["connect-datagram", address] => datagram_socket(address)
                .and_then(|(socket, address)| Ok(socket.connect(address)?))?,
            ["connect-and-send", address] => {
                let (socket, address) = datagram_socket(address)?;
                socket.connect(address)?;
                socket.send(b"x")?;
            }
            ["splice-datagram", address] => {
                let (socket, address) = datagram_socket(address)?;
                socket.connect(address)?;
                rustix::fs::sendfile(&socket, File::open("/usr/bin/true")?, None, 1)?;
            }
            ["listen-and-connect", own, other] => {
                let _listener = TcpListener::bind(own)?;
                TcpStream::connect(other)?;
            }
            ["play-name-server", address, name] => {
                NameServer::start(address, |_| vec![[127, 3, 0, 1].into()])?;
                drop((name, 0).to_socket_addrs()?);
            }
            ["raw-socket"] => {
                drop(rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::UDP))?)
            }
            ["connect-unix", name] => match name.strip_prefix('@') {
                Some(name) => {
                    drop(UnixStream::connect_addr(&net::SocketAddr::from_abstract_name(name)?)?)
                }
                None => drop(UnixStream::connect(name)?),
            },
            ["send-unix", path] => drop(UnixDatagram::unbound()?.send_to(b"x", path)?),
            _ => bail!("no such step: {words:?}"),
        }
        Ok(String::new())
    }

    /// Sends a message on the agents' socket, in the session `s`, and gives the answer.
    fn say(&mut self, message: &str) -> Result<String> {
        let mut message: Value = serde_json::from_str(message)?;
        (message["v"], message["session"]) =
            (json!(1), json!(message["session"].as_str().unwrap_or("s")));
        let mut daemon = match self.daemon.take() {
            Some(daemon) => daemon,
            None => BufReader::new(UnixStream::connect(guard_tests::guest::SOCKET)?),
        };
        daemon.get_mut().write_all(format!("{message}\n").as_bytes())?;
        let mut answer = String::new();
        daemon.read_line(&mut answer)?;
        self.daemon = Some(daemon);
        ensure!(serde_json::from_str::<Value>(&answer)?["ok"] == true, "{answer}");
        Ok(answer)
    }
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::piped()).output()?;
    ensure!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A folder this many levels below `top`, made on the way. Its path can be longer than any that a call accepts.
fn descend(top: &str, depth: u32) -> Result<std::os::fd::OwnedFd> {
    const NAME: &str = "twenty-letters-long_";
    (0..depth).try_fold(rustix::fs::open(top, OFlags::PATH, Mode::empty())?, |folder, _| {
        let _ = rustix::fs::mkdirat(&folder, NAME, Mode::RWXU);
        Ok(rustix::fs::openat(&folder, NAME, OFlags::PATH, Mode::empty())?)
    })
}

fn datagram_socket(address: &str) -> Result<(UdpSocket, SocketAddr)> {
    let address = address.to_socket_addrs()?.next().context("no address")?;
    Ok((UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?, address))
}
