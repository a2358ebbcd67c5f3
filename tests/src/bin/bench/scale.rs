//! What happens under far more processes and messages than an agent brings.

use std::fs::File;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::guarded::{AGENT, Guarded, Running, json_from};
use crate::workload::{self, Caller, FILES};

const PROCESSES: u32 = 100_000;
const SAMPLES: u32 = 5;
const PROCESSES_A_CALL: u32 = 500;

pub fn run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let project = folder.path().join("project");
    workload::lay_out(&project)?;
    let guarded = Guarded::start(&project)?;
    json_from::<u64>(&mut guarded.as_agent(AGENT, &["churn", &PROCESSES_A_CALL.to_string()])?)?;
    guarded.seal_and_enforce()?;

    println!(
        "| Processes | Effects made | Recorded | Counted as lost | Resident | Maps |\n|{}",
        " --- |".repeat(6)
    );
    let (mut made, learned) = (0, guarded.counter("effects")?);
    for sample in 1..=SAMPLES {
        let distinct: u64 = json_from(
            &mut guarded.as_agent(AGENT, &["churn", &(PROCESSES / SAMPLES).to_string()])?,
        )?;
        made += distinct;
        let (recorded, lost) =
            (guarded.counter("effects")? - learned, guarded.counter("lost_events")?);
        let memory = format!("{:.1} MiB | {:.1} MiB", guarded.resident_mib()?, guarded.maps_mib()?);
        println!("| {} | {made} | {recorded} | {lost} | {memory} |", PROCESSES / SAMPLES * sample);
        ensure!(recorded + lost >= made, "effects were lost uncounted");
    }

    let latency = || json_from::<[f64; 2]>(&mut guarded.as_agent("quiet", &["calls", "200"])?);
    let alone = latency()?;
    let flood = |_| {
        anyhow::Ok(Running(
            guarded.as_agent("flood", &["calls", "100000000"])?.stdout(Stdio::null()).spawn()?,
        ))
    };
    let _floods = (0..16).map(flood).collect::<Result<Vec<_>>>()?;
    let flooded = latency()?;
    println!(
        "\nA call and its result take {:.1} ms at the median and {:.1} ms at worst;",
        alone[0], alone[1]
    );
    println!(
        "while another agent floods the socket from 16 processes, {:.1} ms and {:.1} ms.",
        flooded[0], flooded[1]
    );
    Ok(())
}

/// Runs short processes, and then calls that only open files, as fast as they can.
/// Prints a lower bound on the distinct effects that it made.
pub fn churn(processes: u32) -> Result<()> {
    let mut caller = Caller::new(Some(&format!("churn-{}", std::process::id())))?;
    let calls = processes / PROCESSES_A_CALL;
    let forks = format!("i=0; while [ $i -lt {PROCESSES_A_CALL} ]; do (:); i=$((i + 1)); done");
    for _ in 0..calls {
        caller.call("churn", || workload::succeed(Command::new("/bin/sh").args(["-c", &forks])))?;
    }
    for _ in 0..calls {
        caller.call("read", || {
            (0..FILES).try_for_each(|number| Ok(File::open(workload::file(number)).map(drop)?))
        })?;
    }
    println!("{}", calls as usize * (FILES + 1));
    Ok(())
}

/// Makes empty calls, and prints the median and the longest in milliseconds.
pub fn calls(count: u32) -> Result<()> {
    let mut caller = Caller::new(Some(&format!("calls-{}", std::process::id())))?;
    let timed = |_| {
        let start = Instant::now();
        caller.call("nothing", || Ok(())).map(|()| start.elapsed().as_secs_f64() * 1000.0)
    };
    let mut times = (0..count).map(timed).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    println!("{:?}", [times[times.len() / 2], times[times.len() - 1]]);
    Ok(())
}
