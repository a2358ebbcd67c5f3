//! Measures what turnguard costs on the kernel that this runs on. `cargo xtask bench` starts it.

mod enrolment;
mod guarded;
mod overhead;
mod scale;
mod workload;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
enum Task {
    /// The fixed workload: with no monitor, in audit and in enforce
    Overhead {
        /// Also under auditd, which this starts, gives rules and stops
        #[arg(long)]
        auditd: bool,
    },
    /// Memory and loss under process churn, and latency under a flood
    Scale,
    /// A start under the coding profile
    Enrolment,
    /// One run of the workload, which prints its figures as JSON
    #[command(hide = true)]
    Workload(workload::Args),
    #[command(hide = true)]
    Repeat { work: scale::Work, calls: u32 },
    #[command(hide = true)]
    Calls { count: u32 },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Overhead { auditd } => overhead::run(auditd),
        Task::Scale => scale::run(),
        Task::Enrolment => enrolment::run(),
        Task::Workload(args) => workload::run(&args),
        Task::Repeat { work, calls } => scale::repeat(work, calls),
        Task::Calls { count } => scale::calls(count),
    }
}
