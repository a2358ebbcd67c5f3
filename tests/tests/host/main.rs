//! Tests of the real binary against a private daemon, with the probes off.

mod damage;
mod durability;
mod export;
mod fuzz;
mod gateway;
mod hooks;
mod hostile;
mod incident;
mod limits;
mod manual;
mod mcp_clients;
mod mcp_http;
mod mcp_oauth;
mod mcp_stdio;
mod operating;
mod pages;
mod privileges;
mod questions;
mod reflection;
mod released;
mod replay;
mod restarts;
mod socket;
mod stories;
mod structure;
mod support;
