//! The probes. They exist only for the BPF target: `guard-userspace` builds and embeds them.

#![cfg_attr(target_arch = "bpf", no_std, no_main, feature(asm_experimental_arch))]

#[cfg(target_arch = "bpf")]
#[expect(unsafe_code, reason = "probes read kernel memory and call the kernel's helpers")]
#[expect(
    clippy::needless_borrows_for_generic_args,
    reason = "a label is larger than a probe's stack"
)]
mod probes;

#[cfg(not(target_arch = "bpf"))]
fn main() {}
