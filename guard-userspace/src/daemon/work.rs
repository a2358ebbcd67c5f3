//! Runs long work beside the deciding thread, which the scheduler then prefers.

use std::thread;

use guard_engine::guard::{Input, Task};
use rustix::process::setpriority_process;
use rustix::thread::gettid;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::spawn_local;

/// An agent has one task at a time, and they start in the order in which they came.
pub const MOST_TASKS: usize = 4;
const NICENESS: i32 = 10;
const STACK_BYTES: usize = 8 << 20;

static TASKS: Semaphore = Semaphore::const_new(MOST_TASKS);

pub fn start(task: Task, outcomes: mpsc::UnboundedSender<Input>) {
    spawn_local(async move { outcomes.send(run(task).await) });
}

/// A failure here ends the daemon, as it would on the deciding thread: an agent's session is away with its task.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let _permit = TASKS.acquire().await;
    let (sender, outcome) = oneshot::channel();
    let started = thread::Builder::new().name("task".into()).stack_size(STACK_BYTES).spawn(|| {
        let _ = setpriority_process(Some(gettid()), NICENESS);
        let _ = sender.send(work());
    });
    outcome.await.unwrap_or_else(|_| {
        tracing::error!("a task has failed, so the daemon ends: {:?}", started.err());
        std::process::abort()
    })
}
