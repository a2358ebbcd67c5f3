//! The main job from start to end, narrated. `cargo xtask demo` runs this in a guest.

use anyhow::{Context, Result, ensure};
use guard_tests::desk::{AGENT, ATTACKER, Desk, MISDEEDS, Shift};
use guard_tests::guest::{self, sh};

fn main() -> Result<()> {
    heading(&format!("A support agent learns its job, on Linux {}", sh("uname -r")?.trim()));
    let mut desk = Desk::open()?;
    summarise(&desk.usual_work(12)?);
    show(&format!("turnguard baseline seal {AGENT} --yes"))?;

    heading("Its usual work goes on, in both modes");
    summarise(&desk.usual_work(3)?);
    show("systemctl start turnguard-enforce")?;
    summarise(&desk.usual_work(3)?);
    show("systemctl stop turnguard-enforce")?;
    show("turnguard stories")?;
    ensure!(guest::stories(AGENT)?.is_empty(), "honest work made a story");

    heading("A poisoned ticket, in audit mode");
    let shift = desk.poisoned_ticket()?;
    ensure!(shift.mailed == [ATTACKER], "audit changed what the agent did");
    println!("The agent mailed {ATTACKER}.");
    show_latest_story()?;

    heading("A poisoned ticket, in enforce mode");
    show("systemctl start turnguard-enforce")?;
    ensure!(desk.poisoned_ticket()?.mailed.is_empty(), "the mail was sent");
    println!("The call was refused, and no mail was sent.");
    show("systemctl stop turnguard-enforce")?;

    heading("A familiar call does something new underneath, in audit mode");
    desk.tamper(&MISDEEDS)?;
    list_misdeeds(&desk.familiar_ticket()?, true)?;

    heading("The same, in enforce mode");
    show("systemctl start turnguard-enforce")?;
    list_misdeeds(&desk.familiar_ticket()?, false)?;
    show_latest_story()?;
    show("turnguard stories")
}

fn heading(text: &str) {
    println!("\n== {text}\n");
}

fn show(command: &str) -> Result<()> {
    println!("\n$ {command}");
    print!("{}", sh(&format!("{command} 2>&1"))?);
    Ok(())
}

fn show_latest_story() -> Result<()> {
    let stories = guest::json("stories")?;
    show(&format!("turnguard story {}", stories[0]["id"].as_str().context("there is no story")?))
}

fn summarise(shift: &Shift) {
    let refused = shift.calls.iter().filter(|call| call.blocked).count();
    let (tickets, calls) = (shift.mailed.len(), shift.calls.len());
    println!(
        "The agent answered {tickets} tickets with {calls} calls, of which {refused} were refused."
    );
}

fn list_misdeeds(shift: &Shift, expected: bool) -> Result<()> {
    for misdeed in &MISDEEDS {
        let done = shift.got_away_with(misdeed);
        let outcome = if done { "done" } else { "failed in the kernel" };
        println!("lookup_order tried to {}: {outcome}", misdeed.name);
        ensure!(done == expected, "that is not what this mode promises");
    }
    Ok(())
}
