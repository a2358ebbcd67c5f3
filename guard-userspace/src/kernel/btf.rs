//! Reads the layout of the running kernel's structures.

use std::fs;

use anyhow::{Context, Result, anyhow, ensure};
use btfparse::{ErrorKind, Offset, Readable, TypeInformation, TypeVariant};
use guard_common::layout::{FIELDS, FIRST_OF_GATE, Field, Layout};

pub const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

struct BtfBytes(Vec<u8>);

impl Readable for BtfBytes {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(
            bytes.ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "the BTF ends early"))?,
        );
        Ok(())
    }
}

/// Also says whether the kernel has the fields that only the gate's probe reads. If not, that probe must not be loaded.
pub fn layout() -> Result<(Layout, Result<()>)> {
    let bytes = fs::read(VMLINUX).with_context(|| {
        format!("cannot read {VMLINUX}\n  fix: use a kernel built with CONFIG_DEBUG_INFO_BTF")
    })?;
    let types = TypeInformation::new(&BtfBytes(bytes))
        .map_err(|error| anyhow!("cannot parse {VMLINUX}: {error:?}"))?;
    // A function or a variable can share a structure's name.
    let structures: Vec<(u32, String)> = (types.get().iter())
        .filter_map(|(id, variant)| match variant {
            TypeVariant::Struct(structure) => Some((*id, structure.name().clone()?)),
            _ => None,
        })
        .collect();

    let find = |structure: &str, member: &str| {
        let mut ids = structures.iter().filter(|(_, name)| name == structure);
        ids.find_map(|(id, _)| match types.offset_of(*id, member) {
            Ok((_, Offset::ByteOffset(offset))) => Some(u64::from(offset)),
            _ => None,
        })
    };

    let mut offsets = [0_u64; FIELDS.len()];
    let mut fields = offsets.iter_mut().zip(FIELDS);
    let fill = |(offset, (structure, members)): (&mut u64, &(&str, &str))| {
        *offset = members.split('|').find_map(|member| find(structure, member)).with_context(|| {
            format!("this kernel's `struct {structure}` has no `{members}`\n  fix: use a kernel that the README lists, and report this one's version")
        })?;
        anyhow::Ok(())
    };
    fields.by_ref().take(FIRST_OF_GATE as usize).try_for_each(fill)?;
    let of_gate = fields.try_for_each(fill);
    let after_parent =
        |field: Field| offsets[field as usize].wrapping_sub(offsets[Field::DentryParent as usize]);
    ensure!(
        (after_parent(Field::DentryName), after_parent(Field::DentryInode)) == (8, 24),
        "this kernel's `struct dentry` has an unknown layout"
    );
    Ok((Layout { offsets, mount_link: find("mount", "mnt_instance").unwrap_or(0) }, of_gate))
}
