//! Tests of the installed package on a real kernel. `cargo xtask guest` runs them, one at a time.
//!
//! The modules `without_bpf_lsm` and `reboot` get guests of their own, and `clients`, `rpm`, `upgrade` and the tests named
//! `slow_…` run only with `--clients`.

mod bad_input;
mod client_habits;
mod clients;
mod credentials;
mod effects;
mod egress;
mod limits;
mod manual;
mod mcp;
mod package;
mod privileges;
mod profile;
mod protection;
mod reader;
mod real_work;
mod reboot;
mod recovery;
mod resolved;
mod review;
mod rpm;
mod secrets;
mod support;
mod units;
mod upgrade;
mod watches;
mod without_bpf_lsm;
