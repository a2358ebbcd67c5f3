//! Tells the service manager that the daemon is ready, alive or stopping.

use std::env;
use std::os::unix::net::UnixDatagram;

use sd_notify::NotifyState;

/// Holds a connection from before the daemon changed its user, who may be unable to reach the socket.
pub struct ServiceManager(Option<UnixDatagram>);

impl ServiceManager {
    pub fn connect() -> Self {
        let connect = |path| UnixDatagram::unbound().ok().filter(|it| it.connect(path).is_ok());
        Self(env::var_os("NOTIFY_SOCKET").and_then(connect))
    }

    pub fn notify(&self, state: NotifyState) {
        let line = format!("{state}\n");
        if self.0.as_ref().is_none_or(|socket| socket.send(line.as_bytes()).is_err())
            && let Err(error) = sd_notify::notify(false, &[state])
        {
            tracing::debug!("cannot notify the service manager: {error}");
        }
    }
}
