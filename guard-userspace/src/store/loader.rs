//! The thread that reads back what a decision needs, so that no other decision waits for that.

use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use guard_engine::stored::{Load, Loaded};
use tokio::sync::oneshot;

use super::Store;

#[derive(Clone)]
pub struct Loader(mpsc::Sender<(Load, oneshot::Sender<Result<Loaded>>)>);

impl Loader {
    pub fn spawn(store: Store) -> Result<Self> {
        let (loader, queue) = mpsc::channel::<(Load, oneshot::Sender<_>)>();
        thread::Builder::new().name("loader".into()).spawn(move || {
            for (load, answer) in queue.iter().filter(|(_, answer)| !answer.is_closed()) {
                let _ = answer.send(match &load {
                    Load::Session { agent, session, .. } => store.session(agent, session),
                    Load::Contexts(contexts) => Ok(store.contexts(contexts)),
                });
            }
        })?;
        Ok(Self(loader))
    }

    pub async fn load(&self, load: Load) -> Result<Loaded> {
        let (sender, answer) = oneshot::channel();
        let _ = self.0.send((load, sender));
        answer.await?
    }
}
