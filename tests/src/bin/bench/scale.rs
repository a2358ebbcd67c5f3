//! What happens under far more processes and messages than an agent brings.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};

use crate::guarded::{AGENT, Guarded, Running, json_from};
use crate::workload::{self, Caller, FILES};

const PROCESSES: u32 = 100_000;
const SAMPLES: u32 = 5;
const PROCESSES_A_CALL: u32 = 500;
const READING_CALLS: u32 = 100;
const HOME_FILES: usize = 1_000_000;
const NAMES_A_FILE: usize = 1000;

pub fn run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let project = folder.path().join("project");
    workload::lay_out(&project)?;
    let guarded = Guarded::start(&project)?;
    let repeat = |work: &str, calls: u32| {
        json_from::<f64>(&mut guarded.as_agent(AGENT, &["repeat", work, &calls.to_string()])?)
    };
    // Gives the effects that were recorded or counted as lost, and their rate.
    let run = |work: &str, calls: u32| {
        let counted = || anyhow::Ok(guarded.counter("effects")? + guarded.counter("lost_events")?);
        let before = counted()?;
        let seconds = repeat(work, calls)?;
        let effects = counted()? - before;
        anyhow::Ok((effects, effects as f64 / seconds))
    };
    ["task", "forks", "reads"].into_iter().try_for_each(|work| repeat(work, 1).map(drop))?;
    guarded.seal_and_enforce()?;
    let (_, usual) = run("task", 20)?;

    println!("The task, a call each with no pause, makes {usual:.0} effects a second.\n");
    println!(
        "| Processes | Effects a second | Times the task's | Recorded | Counted as lost | Resident | Maps |\n|{}",
        " --- |".repeat(7)
    );
    let (calls, earlier) = (PROCESSES / SAMPLES / PROCESSES_A_CALL, guarded.counter("effects")?);
    for sample in 1..=SAMPLES {
        let ((started, _), (read, rate)) = (run("forks", calls)?, run("reads", READING_CALLS)?);
        let (recorded, lost) =
            (guarded.counter("effects")? - earlier, guarded.counter("lost_events")?);
        let memory = format!("{:.1} MiB | {:.1} MiB", guarded.resident_mib()?, guarded.maps_mib()?);
        let (processes, times) = (PROCESSES / SAMPLES * sample, rate / usual);
        println!("| {processes} | {rate:.0} | {times:.1} | {recorded} | {lost} | {memory} |");
        ensure!(
            started >= calls.into() && read >= u64::from(READING_CALLS) * FILES as u64,
            "effects were lost uncounted"
        );
    }

    println!("\n| A call and its result, in ms | Median | p99 | Worst |\n|{}", " --- |".repeat(4));
    let latency = |title: &str| {
        let [median, most, worst]: [f64; 3] =
            json_from(&mut guarded.as_agent("quiet", &["calls", "1000"])?)?;
        println!("| {title} | {median:.1} | {most:.1} | {worst:.1} |");
        anyhow::Ok(())
    };
    latency("Alone")?;
    let home = folder.path().join("home");
    fill(&home)?;
    let is_over = AtomicBool::new(false);
    let enrol = || {
        while !is_over.load(Ordering::Relaxed) {
            let mut command = guarded.host.command(["run", "--agent", "large", "--", "true"]);
            workload::succeed(command.env("HOME", &home).current_dir(&home))?;
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let enrolling = scope.spawn(enrol);
        let measured = latency("Another agent keeps enrolling with a million files");
        is_over.store(true, Ordering::Relaxed);
        enrolling.join().map_err(|_| anyhow!("the enrolments failed"))?.and(measured)
    })?;
    let flood = |_| {
        anyhow::Ok(Running(
            guarded.as_agent("flood", &["calls", "100000000"])?.stdout(Stdio::null()).spawn()?,
        ))
    };
    let _floods = (0..16).map(flood).collect::<Result<Vec<_>>>()?;
    latency("Another agent floods the socket from 16 processes")
}

/// Half of the names are where the search for credentials looks. They are hard links, so that a guest's disk holds them.
fn fill(home: &Path) -> Result<()> {
    let folders = ["", ".ssh", ".aws", "work"].map(|it| home.join(it));
    folders.iter().try_for_each(fs::create_dir_all)?;
    for (number, folder) in folders.iter().cycle().take(HOME_FILES / NAMES_A_FILE).enumerate() {
        let first = folder.join(number.to_string());
        File::create(&first)?;
        (1..NAMES_A_FILE)
            .try_for_each(|it| fs::hard_link(&first, first.with_extension(it.to_string())))?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Work {
    Task,
    /// Short processes.
    Forks,
    /// Nothing but distinct effects.
    Reads,
}

/// Makes calls as fast as it can, and prints how many seconds they took.
pub fn repeat(work: Work, calls: u32) -> Result<()> {
    let mut caller = Caller::new(Some(&format!("repeat-{}", std::process::id())))?;
    let forks = format!("i=0; while [ $i -lt {PROCESSES_A_CALL} ]; do (:); i=$((i + 1)); done");
    let files: Vec<_> = (0..FILES).map(workload::file).collect();
    let start = Instant::now();
    for _ in 0..calls {
        caller.call(&format!("{work:?}"), || match work {
            Work::Task => workload::task(),
            Work::Forks => workload::succeed(Command::new("/bin/sh").args(["-c", &forks])),
            Work::Reads => files.iter().try_for_each(|file| Ok(File::open(file).map(drop)?)),
        })?;
    }
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}

/// Makes empty calls, and prints the median, the 99th percentile and the longest in milliseconds.
pub fn calls(count: u32) -> Result<()> {
    let mut caller = Caller::new(Some(&format!("calls-{}", std::process::id())))?;
    let timed = |_| {
        let start = Instant::now();
        caller.call("nothing", || Ok(())).map(|()| start.elapsed().as_secs_f64() * 1000.0)
    };
    let mut times = (0..count).map(timed).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    println!("{:?}", [50, 99, 100].map(|it| times[(times.len() * it).div_ceil(100) - 1]));
    Ok(())
}
