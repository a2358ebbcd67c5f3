//! Runs long work beside the deciding thread.

use guard_engine::guard::{Input, Task};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

pub fn start(task: Box<Task>, outcomes: mpsc::UnboundedSender<Input>) {
    spawn_blocking(move || outcomes.send(task.run()));
}
