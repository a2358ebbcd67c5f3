//! Hands stories to other systems. No decision waits for any of them.

mod journal;
mod otlp;
mod outlet;

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use guard_engine::spans::SessionSpan;
use guard_engine::story::Story;

use self::journal::Log;
use self::otlp::Collector;
use self::outlet::Outlet;
use crate::helper::{Helper, HelperRequest, LineFile};
use crate::paths;
use crate::report::{hostname, inert, ocsf};

pub struct Exporters {
    log: (Log, Outlet),
    ocsf: Option<(PathBuf, Outlet)>,
    otlp: Option<Collector>,
    /// Why the configured metrics are not served.
    pub metrics_error: Option<String>,
}

impl Exporters {
    pub fn new() -> Result<Self> {
        let log = Log::of_this_process();
        let outlet = Outlet::spawn("journal", move |record| log.write(record))?;
        Ok(Self { log: (log, outlet), ocsf: None, otlp: None, metrics_error: None })
    }

    pub fn write_findings_to(&mut self, path: Option<&PathBuf>, helper: &Helper) -> Result<()> {
        if self.ocsf.as_ref().map(|(current, _)| current) != path {
            let open = |path: &PathBuf| anyhow::Ok((path.clone(), findings_outlet(path, helper)?));
            self.ocsf = path.map(open).transpose()?;
        }
        Ok(())
    }

    pub fn send_to_collector(&mut self, address: Option<&String>) -> Result<()> {
        if self.otlp.as_ref().map(|it| &it.address) != address {
            self.otlp = address.map(|it| Collector::new(it)).transpose()?;
        }
        Ok(())
    }

    pub fn trace(&self, spans: Vec<SessionSpan>) {
        if let Some(collector) = &self.otlp {
            spans.into_iter().for_each(|span| collector.spans.offer(span));
        }
    }

    pub fn announce(&self, story: &Story) {
        self.otlp.iter().for_each(|it| it.stories.offer(story.clone()));
        let (log, outlet) = &self.log;
        outlet.offer(log.record(&story.headline));
        if let Some((_, outlet)) = &self.ocsf {
            let finding = ocsf::finding(story, &hostname());
            outlet.offer(inert::json(&finding).expect("a JSON value can be written"));
        }
    }

    fn outlets(&self) -> impl Iterator<Item = &Outlet> {
        [&self.log.1].into_iter().chain(self.ocsf.as_ref().map(|(_, outlet)| outlet))
    }

    /// How many records each exporter could not hand on.
    pub fn dropped(&self) -> Vec<(&'static str, u64)> {
        let otlp = self.otlp.iter().flat_map(|it| [it.stories.dropped(), it.spans.dropped()]);
        self.outlets().map(Outlet::dropped).chain(otlp).collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let losses = self.dropped().into_iter().filter(|&(_, count)| count > 0);
        let losses = losses.map(|(name, count)| {
            format!(
                "the {name} exporter lost {count} {}",
                if name == otlp::TRACES { "spans" } else { "stories" }
            )
        });
        losses.chain(self.metrics_error.clone())
    }

    /// Gives the consumers a moment to take the last stories.
    pub fn flush(&self) {
        self.outlets().for_each(Outlet::flush);
        if let Some(collector) = &self.otlp {
            collector.stories.flush();
            collector.spans.flush();
        }
    }
}

/// Outside the daemon's own folders, the helper writes the file, which may be root's alone.
fn findings_outlet(path: &Path, helper: &Helper) -> Result<Outlet> {
    if paths::is_in_daemons_folders(path) {
        let mut file = LineFile::new(path.to_owned());
        return Outlet::spawn("ocsf", move |finding| file.append(finding));
    }
    let mut line = helper.line()?;
    Outlet::spawn("ocsf", move |finding| {
        let appended = line.exchange(&HelperRequest::AppendFinding(finding.to_owned()), &[]);
        appended.map(|((), _)| ()).map_err(|error| io::Error::other(format!("{error:#}")))
    })
}
