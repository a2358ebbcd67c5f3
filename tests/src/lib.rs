//! Support code for the black-box tests.

pub mod claude_code;
pub mod coding;
pub mod desk;
pub mod developer;
pub mod egress;
pub mod gateway;
pub mod guest;
pub mod host;
pub mod manual;
pub mod otlp;
pub mod proxy;
pub mod puppet;
pub mod servers;
pub mod terminal;
pub mod web;
