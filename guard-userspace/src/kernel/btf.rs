//! Reads the layout of the running kernel's structures.

use std::fs;

use anyhow::{Context, Result, anyhow, ensure};
use btfparse::{ErrorKind, Offset, Readable, TypeInformation, TypeVariant};
use guard_common::layout::{FIELDS, Field};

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

pub fn offsets() -> Result<[u64; FIELDS.len()]> {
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

    let mut offsets = [0_u64; FIELDS.len()];
    for (offset, (structure, members)) in offsets.iter_mut().zip(FIELDS) {
        let ids = || structures.iter().filter(|(_, name)| name == structure).map(|(id, _)| *id);
        let found = members
            .split('|')
            .flat_map(|member| ids().map(move |id| (id, member)))
            .find_map(|(id, member)| match types.offset_of(id, member) {
                Ok((_, Offset::ByteOffset(offset))) => Some(offset),
                _ => None,
            });
        *offset = found.with_context(|| format!("this kernel's `struct {structure}` has no `{members}`\n  fix: use Linux 6.1 or 6.12, or report this kernel's version"))?.into();
    }
    let after_parent =
        |field: Field| offsets[field as usize].wrapping_sub(offsets[Field::DentryParent as usize]);
    ensure!(
        (after_parent(Field::DentryName), after_parent(Field::DentryInode)) == (8, 24),
        "this kernel's `struct dentry` has an unknown layout"
    );
    Ok(offsets)
}
