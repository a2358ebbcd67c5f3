//! Loads a program onto any kernel function, which aya cannot do for one that changes the function's result.

#![expect(unsafe_code, reason = "the bpf system call has no safe wrapper for these commands")]

use std::collections::HashSet;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use aya::Ebpf;
use aya::maps::Map;
use aya_obj::Object;
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};

use super::pins;

const LOG_BYTES: usize = 1 << 20;

/// `fill` may store only pointers to memory that outlives this call, with that memory's true size.
fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<i32> {
    // SAFETY: the union is made of integers.
    let mut request: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut request);
    // SAFETY: the kernel touches only the request, and what `fill` made it point to.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut request, size_of::<bpf_attr>())
    } {
        -1 => Err(io::Error::last_os_error()),
        number => Ok(number as i32),
    }
}

fn new_descriptor(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: these commands return a new descriptor, which nothing else owns.
    bpf(command, fill).map(|number| unsafe { OwnedFd::from_raw_fd(number) })
}

/// Of any pinned object. aya keeps a link's descriptor to itself.
pub fn open_pinned(pin: &Path) -> io::Result<OwnedFd> {
    let pin = CString::new(pin.as_os_str().as_bytes())?;
    new_descriptor(bpf_cmd::BPF_OBJ_GET, |it| it.__bindgen_anon_4.pathname = pin.as_ptr() as u64)
}

fn number(descriptor: &OwnedFd) -> u32 {
    descriptor.as_raw_fd().cast_unsigned()
}

/// The programs of an object, linked to the maps that aya made for it.
pub struct LinkedObject {
    object: Object,
    types: OwnedFd,
    _maps: Vec<OwnedFd>,
}

impl LinkedObject {
    pub fn new(bytes: &[u8], loaded: &Ebpf) -> Result<Self> {
        let mut object = Object::parse(bytes)?;
        let features = aya::features().btf().context("this kernel takes no BTF")?;
        let types =
            object.fixup_and_sanitize_btf(features)?.context("the probes have no BTF")?.to_bytes();
        let types = new_descriptor(bpf_cmd::BPF_BTF_LOAD, |request| {
            request.__bindgen_anon_7.btf = types.as_ptr() as u64;
            request.__bindgen_anon_7.btf_size = types.len() as u32;
        })?;
        let definitions = std::mem::take(&mut object.maps);
        let descriptor = |name: &String| match loaded.map(name) {
            // The constants' maps are arrays, and are not pinned.
            Some(Map::Array(map)) => Ok(map.fd().as_fd().try_clone_to_owned()?),
            _ => pins::descriptor(name),
        };
        let maps = definitions.keys().map(descriptor).collect::<Result<Vec<_>>>()?;
        let code = HashSet::from_iter(object.functions.keys().map(|(section, _)| *section));
        let each =
            definitions.iter().zip(&maps).map(|((name, map), it)| (&**name, it.as_raw_fd(), map));
        object.relocate_maps(each, &code)?;
        object.relocate_calls(&code)?;
        Ok(Self { object, types, _maps: maps })
    }

    /// Has the kernel verify a program for the function with this BTF id. If it `denies`, a result other than zero is
    /// returned in that function's place.
    pub fn load(&self, name: &str, function: u32, denies: bool) -> Result<TracingProgram> {
        let program = self.object.programs.get(name).context("there is no such program")?;
        let code = &self.object.functions[&program.function_key()];
        let functions = code.func_info.func_info_bytes();
        let kind = if denies {
            bpf_attach_type::BPF_MODIFY_RETURN
        } else {
            bpf_attach_type::BPF_TRACE_FENTRY
        };
        let attempt = |log: &mut [u8]| {
            new_descriptor(bpf_cmd::BPF_PROG_LOAD, |request| {
                // SAFETY: any bytes are this member of the union.
                let load = unsafe { &mut request.__bindgen_anon_3 };
                (load.prog_type, load.expected_attach_type) =
                    (bpf_prog_type::BPF_PROG_TYPE_TRACING as u32, kind as u32);
                (load.insns, load.insn_cnt) =
                    (code.instructions.as_ptr() as u64, code.instructions.len() as u32);
                (load.func_info, load.func_info_cnt) =
                    (functions.as_ptr() as u64, code.func_info.len() as u32);
                load.func_info_rec_size = code.func_info_rec_size as u32;
                (load.prog_btf_fd, load.attach_btf_id) = (number(&self.types), function);
                load.license = program.license.as_ptr() as u64;
                if !log.is_empty() {
                    (load.log_buf, load.log_size, load.log_level) =
                        (log.as_mut_ptr() as u64, log.len() as u32, 1);
                }
            })
        };
        attempt(&mut []).map(TracingProgram).map_err(|error| {
            // Keeping a log slows the verifier, so only a refusal gets one.
            let mut log = vec![0; LOG_BYTES];
            drop(attempt(&mut log));
            anyhow!("{error}{}", last_lines(String::from_utf8_lossy(&log).trim_end_matches('\0')))
        })
    }
}

/// The end of a verifier's log, where its cause stands.
pub fn last_lines(log: &str) -> String {
    format!("\n{}", &log[log.match_indices('\n').nth_back(60).map_or(0, |(at, _)| at + 1)..])
}

pub struct TracingProgram(OwnedFd);

impl TracingProgram {
    pub fn attach_and_pin(&self, pin: &Path) -> Result<()> {
        let link = new_descriptor(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, |request| {
            request.raw_tracepoint.prog_fd = number(&self.0);
        })?;
        let pin = CString::new(pin.as_os_str().as_bytes())?;
        bpf(bpf_cmd::BPF_OBJ_PIN, |request| {
            request.__bindgen_anon_4.pathname = pin.as_ptr() as u64;
            request.__bindgen_anon_4.bpf_fd = number(&link);
        })?;
        Ok(())
    }
}
