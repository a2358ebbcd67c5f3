//! A private daemon on the host: the real binary, under a temporary root, with the probes off.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

/// `TURNGUARD_BIN`, or else the binary in the test executable's profile folder.
pub fn binary() -> PathBuf {
    env::var_os("TURNGUARD_BIN").map(PathBuf::from).unwrap_or_else(|| {
        let test = env::current_exe().expect("a test knows its own path");
        test.ancestors().nth(2).expect("a test lies in PROFILE/deps").join("turnguard")
    })
}

/// Polls until `probe` gives a value.
pub fn eventually<T>(what: &str, probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    within(PATIENCE, what, probe)
}

pub fn within<T>(
    patience: Duration,
    what: &str,
    mut probe: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = probe()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < patience, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// One field of what the kernel says of a process or a thread.
pub fn status_field(pid: u32, name: &str) -> Result<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    Ok(value.with_context(|| format!("no {name} in the status"))?.trim().to_owned())
}

/// A daemon's only child.
pub fn helper_of(daemon: u32) -> Result<u32> {
    let pids = fs::read_dir("/proc")?.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    let is_child = |pid: &u32| status_field(*pid, "PPid").is_ok_and(|it| it == daemon.to_string());
    pids.into_iter().find(is_child).context("the daemon has no helper")
}

pub struct Host {
    root: TempDir,
    daemon: Option<Child>,
}

impl Host {
    pub fn start() -> Result<Self> {
        Self::with_config("")
    }

    pub fn with_config(config: &str) -> Result<Self> {
        let mut host = Self::stopped(config)?;
        host.restart()?;
        Ok(host)
    }

    /// A root and a configuration, with no daemon yet.
    pub fn stopped(config: &str) -> Result<Self> {
        let host = Self { root: tempfile::tempdir()?, daemon: None };
        for folder in ["etc/turnguard", "run/turnguard", "workspace"] {
            fs::create_dir_all(host.path(folder))?;
        }
        host.configure(config)?;
        Ok(host)
    }

    /// Writes the configuration: `config`, and after it the `[kernel]` table that turns the probes off.
    pub fn configure(&self, config: &str) -> Result<()> {
        let text = format!("{config}\n[kernel]\nprobes = false\n");
        Ok(fs::write(self.path("etc/turnguard/turnguard.toml"), text)?)
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn path(&self, below_root: &str) -> PathBuf {
        self.root().join(below_root)
    }

    /// What the daemon has written to its standard error.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path("daemon.log")).unwrap_or_default()
    }

    /// Kills the daemon if it runs, starts one, and waits until it is ready.
    pub fn restart(&mut self) -> Result<()> {
        self.restart_as(self.command(["daemon"]))
    }

    /// Like [`restart`](Self::restart), with a command that ends up executing the daemon.
    pub fn restart_as(&mut self, mut command: Command) -> Result<()> {
        self.kill();
        let folder = tempfile::tempdir()?;
        let notify_path = folder.path().join("notify");
        let notify = UnixDatagram::bind(&notify_path)?;
        notify.set_read_timeout(Some(Duration::from_millis(100)))?;
        let log = fs::File::options().create(true).append(true).open(self.path("daemon.log"))?;
        command.env("TURNGUARD_ROOT", self.root()).env("NOTIFY_SOCKET", notify_path);
        let spawned = command.stdin(Stdio::null()).stderr(log).spawn();
        let daemon =
            self.daemon.insert(spawned.context("cannot start the daemon: build it first")?);
        let ready = eventually("the daemon is ready", || {
            ensure!(daemon.try_wait()?.is_none(), "the daemon exited");
            let mut message = [0; 256];
            Ok((notify.recv(&mut message).is_ok() && message.starts_with(b"READY=1")).then_some(()))
        });
        ready.with_context(|| self.log())
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
    }

    /// Stops the daemon as systemd does.
    pub fn stop(&mut self) -> Result<()> {
        self.signal(Signal::TERM)?;
        let status = self.daemon.take().context("no daemon runs")?.wait()?;
        ensure!(status.success(), "the daemon ended with {status}: {}", self.log());
        Ok(())
    }

    pub fn pid(&self) -> Result<Pid> {
        Ok(Pid::from_child(self.daemon.as_ref().context("no daemon runs")?))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(self.pid()?, signal)?)
    }

    pub fn enforce(&self, on: bool) -> Result<()> {
        self.run(&["enforce", if on { "on" } else { "off" }]).map(drop)
    }

    /// The binary, aimed at this daemon, in an empty workspace.
    pub fn command(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = Command::new(binary());
        command.args(arguments).env("TURNGUARD_ROOT", self.root());
        command.current_dir(self.path("workspace"));
        command
    }

    pub fn output(&self, arguments: &[&str]) -> Result<Output> {
        Ok(self.command(arguments).output()?)
    }

    /// The standard output of a command that must succeed.
    pub fn run(&self, arguments: &[&str]) -> Result<String> {
        let output = self.output(arguments)?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{arguments:?} ended with {}: {errors}", output.status);
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The standard error of a command that must exit with 1.
    pub fn fails(&self, arguments: &[&str]) -> Result<String> {
        let output = self.output(arguments)?;
        ensure!(output.status.code() == Some(1), "{arguments:?} ended with {}", output.status);
        Ok(String::from_utf8(output.stderr)?)
    }

    /// Runs a command with `--json`.
    pub fn json(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(&[arguments, &["--json"]].concat())?)?)
    }

    /// A connection to the agents' socket from this process, which is not enrolled.
    pub fn connect(&self) -> Result<UnixStream> {
        let socket = UnixStream::connect(self.path("run/turnguard/agent.sock"))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(socket)
    }

    /// Starts a runtime under `turnguard run` that speaks on the agents' socket for the test.
    pub fn agent(&self, name: &str) -> Result<Agent> {
        let mut command = self.command(["run", "--agent", name, "--", "perl", "-e", RELAY]);
        command.arg(self.path("run/turnguard/agent.sock"));
        Agent::spawn(command)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Copies each line from standard input to the socket, and its answer to standard output. Perl is part of every Debian.
pub const RELAY: &str = r#"use IO::Socket::UNIX; $| = 1; $SIG{PIPE} = "IGNORE";
my $socket = IO::Socket::UNIX->new(Peer => $ARGV[0]) or die "$!\n";
while (<STDIN>) { print $socket $_; print(scalar(<$socket>) // exit) }"#;

/// An enrolled process, with one connection to the agents' socket.
pub struct Agent {
    process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Agent {
    /// `command` must end up running [`RELAY`].
    pub fn spawn(mut command: Command) -> Result<Self> {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let input = process.stdin.take().context("no stdin")?;
        let output = BufReader::new(process.stdout.take().context("no stdout")?);
        Ok(Self { process, input, output })
    }

    pub fn send_line(&mut self, line: &[u8]) -> Result<Value> {
        self.input.write_all(&[line, b"\n"].concat())?;
        let mut answer = String::new();
        ensure!(self.output.read_line(&mut answer)? > 0, "the connection closed");
        Ok(serde_json::from_str(&answer)?)
    }

    /// Adds the protocol's version, and returns the answer whatever it is.
    pub fn send(&mut self, mut message: Value) -> Result<Value> {
        message["v"] = 1.into();
        self.send_line(message.to_string().as_bytes())
    }

    fn accepted(&mut self, message: Value) -> Result<Value> {
        let answer = self.send(message)?;
        ensure!(answer["ok"] == true, "the daemon answered {answer}");
        Ok(answer)
    }

    pub fn prompt(&mut self, session: &str, text: &str) -> Result<Value> {
        self.accepted(json!({"type": "prompt", "session": session, "text": text}))
    }

    pub fn call(&mut self, session: &str, id: &str, tool: &str, arguments: Value) -> Result<Value> {
        self.accepted(
            json!({"type": "call", "session": session, "id": id, "tool": tool, "arguments": arguments}),
        )
    }

    pub fn result(&mut self, session: &str, id: &str, content: Value) -> Result<Value> {
        self.accepted(json!({"type": "result", "session": session, "id": id, "content": content}))
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
