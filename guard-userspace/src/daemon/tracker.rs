//! The daemon's view of the kernel: the maps that it was lent, and the helper for all else.

use anyhow::Result;
use guard_common::hash::Secret;
use guard_engine::guard::Peer;

use crate::helper::{Helper, HelperRequest, Housekeeping, OpenedProbes, WirePeer};
use crate::kernel::{Coverage, LentMaps};

pub struct RemoteTracker {
    pub helper: Helper,
    /// Or why there are no probes.
    pub maps: Result<LentMaps, String>,
    /// What the probes can do, once they are open.
    coverage: Coverage,
    /// Why probes that opened late do not have the configuration yet.
    pub unconfigured: Option<String>,
    /// How many running agents the probes do not follow, because they enrolled before those were loaded.
    pub unlabelled_trees: usize,
    pub egress_faults: Vec<String>,
}

impl RemoteTracker {
    pub fn without_probes(helper: Helper) -> Self {
        let cause = "the configuration turns the probes off".to_owned();
        let (maps, coverage) = (Err(cause.clone()), Coverage::CallsOnly { cause });
        Self {
            helper,
            maps,
            coverage,
            unconfigured: None,
            unlabelled_trees: 0,
            egress_faults: Vec::new(),
        }
    }

    /// It takes seconds if the probes have to be loaded.
    pub async fn borrow_maps(helper: Helper) -> Result<(LentMaps, Coverage)> {
        let (OpenedProbes { secret, coverage }, descriptors) =
            helper.ask_slowly(HelperRequest::OpenProbes).await?;
        let mut maps = LentMaps::adopt(Secret(secret), descriptors)?;
        maps.decoder.look_up =
            Box::new(move |pid, key| helper.ask(&HelperRequest::Program { pid, key }).ok()?);
        Ok((maps, coverage))
    }

    pub fn take_maps(&mut self, borrowed: Result<(LentMaps, Coverage)>) {
        self.maps = match borrowed {
            Ok((maps, coverage)) => {
                self.coverage = coverage;
                Ok(maps)
            }
            Err(error) => Err(format!("{error:#}")),
        };
    }

    pub fn coverage(&self) -> Coverage {
        match (&self.maps, &self.unconfigured) {
            (Ok(_), None) => self.coverage.clone(),
            (Err(cause), _) | (_, Some(cause)) => Coverage::CallsOnly { cause: cause.clone() },
        }
    }

    /// `None` for a live process that is not guarded. An error for one that is gone.
    pub fn identify(&mut self, pid: u32) -> Result<Option<Peer>> {
        let found: Option<WirePeer> = self.helper.ask(&HelperRequest::Identify { pid })?;
        Ok(found.map(|WirePeer(peer)| peer))
    }

    pub fn meet_hosts(&mut self, names: &[String]) {
        if let Ok(maps) = &mut self.maps {
            names.iter().for_each(|name| maps.decoder.meet_host(name));
        }
    }

    /// Due every few seconds.
    pub fn tick(&mut self) {
        match self.helper.ask(&HelperRequest::Tick) {
            Ok(Housekeeping { unlabelled_trees, host_names, egress_faults }) => {
                (self.unlabelled_trees, self.egress_faults) = (unlabelled_trees, egress_faults);
                self.meet_hosts(&host_names);
            }
            Err(error) => tracing::warn!("{error:#}"),
        }
    }
}
