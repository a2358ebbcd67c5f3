//! The daemon's status in Prometheus's text format. No label holds anything that an attacker chooses.

use std::fmt::Display;

use crate::admin::{AgentStatus, Counters, EffectCoverage, Mode, Phase, Status};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// `dropped` counts what each exporter could not hand on. `refused` are the agents whose ConfigMap is not in force.
pub fn render<'a>(
    status: &Status,
    dropped: &[(&str, u64)],
    refused: impl Iterator<Item = &'a String>,
) -> String {
    let mut page = MetricsPage { text: String::new(), family: "", agents: &status.agents };
    page.host(status);
    page.family("export_dropped_total", "Stories or spans that an exporter could not hand on.");
    for (exporter, count) in dropped {
        page.sample(&[("exporter", exporter)], count);
    }
    page.family("baseline_refused", "1 while the agent's ConfigMap is not in force.");
    refused.for_each(|agent| _ = page.sample(&[("agent", agent)], 1));
    page.agent_states();
    page.agent_counters();
    page.text
}

struct MetricsPage<'a> {
    text: String,
    family: &'static str,
    agents: &'a [AgentStatus],
}

impl MetricsPage<'_> {
    fn host(&mut self, status: &Status) {
        self.family("build_info", "The daemon's version.")
            .sample(&[("version", &status.release)], 1);
        self.family("start_time_seconds", "When the daemon started.")
            .sample(&[], status.started.as_second());
        self.family("enforcing", "1 in enforce mode, 0 in audit mode.")
            .sample(&[], u8::from(status.mode == Mode::Enforce));
        self.family("effects_recorded", "1 if the probes record effects.")
            .sample(&[], u8::from(!matches!(status.coverage, EffectCoverage::Unseen { .. })));
        let is_best_effort = matches!(status.coverage, EffectCoverage::WithoutLsm { .. });
        self.family("effects_deniable", "1 if the probes can deny effects.")
            .sample(&[], u8::from(is_best_effort || status.coverage == EffectCoverage::Full));
        self.family(
            "effects_best_effort",
            "1 if BPF LSM is inactive, so that the kernel can skip some denials.",
        )
        .sample(&[], u8::from(is_best_effort));
        let of_agents: usize = status.agents.iter().map(|agent| agent.warnings.len()).sum();
        self.family("warnings", "How many warnings `turnguard status` shows.")
            .sample(&[], status.warnings.len() + of_agents);
        let storage = &status.storage;
        self.family("storage_bytes", "The size of the database.").sample(&[], storage.bytes);
        self.family("storage_failing", "1 while writes to the database fail.")
            .sample(&[], u8::from(storage.error.is_some()));
        self.family("unstored_total", "Records that could not be stored.")
            .sample(&[("kind", "story")], storage.unstored_stories)
            .sample(&[("kind", "call")], storage.unstored_calls);
    }

    fn agent_states(&mut self) {
        self.family("agent_sealed", "1 once the baseline is sealed, 0 while it learns.")
            .by_agent(|agent| Some(u8::from(agent.phase == Phase::Sealed)));
        self.family("agent_sealed_time_seconds", "When the baseline was sealed.")
            .by_agent(|agent| Some(agent.sealed_at?.as_second()));
        self.family("agent_relieved", "1 while the agent is put into audit or learning.")
            .by_agent(|agent| Some(u8::from(agent.exemption.is_some())));
        self.family("agent_settled", "1 if the deviation rate has settled.")
            .by_agent(|agent| Some(u8::from(agent.readiness.settled)));
        self.family("agent_deviation_ratio", "The share of recent calls that deviated.")
            .by_agent(|agent| agent.readiness.rate);
        self.family("agent_attributed_ratio", "The share of effects that were tied to a call.")
            .by_agent(|agent| agent.attributed);
        self.family("agent_open_calls", "Calls that await their results.")
            .by_agent(|agent| Some(agent.open_calls));
    }

    fn agent_counters(&mut self) {
        self.family("calls_total", "Calls, by verdict.");
        for agent in self.agents {
            let Counters { calls_allowed, calls_noted, calls_denied, .. } = agent.counters;
            for (verdict, count) in
                [("allow", calls_allowed), ("note", calls_noted), ("deny", calls_denied)]
            {
                self.sample(&[("agent", &agent.name), ("verdict", verdict)], count);
            }
        }
        let mut counter = |name, help, read: fn(&Counters) -> u64| {
            self.family(name, help).by_agent(|agent| Some(read(&agent.counters)));
        };
        counter("calls_blocked_total", "Denied calls that were refused.", |it| it.calls_blocked);
        counter("results_total", "Results inspected.", |it| it.results);
        counter("results_withheld_total", "Results withheld.", |it| it.results_withheld);
        counter("effects_total", "Effects recorded.", |it| it.effects);
        counter("effects_denied_total", "Effects that a rule denies.", |it| it.effects_denied);
        counter("effects_blocked_total", "Denied effects that failed.", |it| it.effects_blocked);
        counter("stories_total", "Stories opened.", |it| it.stories);
        self.family("lost_events_total", "Events that the probes could not record.")
            .by_agent(|agent| Some(agent.lost_events));
        self.family("decision_seconds_total", "Time spent on answering calls and results.")
            .by_agent(|agent| Some(agent.counters.decision_micros as f64 / 1e6));
    }

    /// Starts a family, which is a counter if its name ends in `_total`, and otherwise a gauge.
    fn family(&mut self, name: &'static str, help: &str) -> &mut Self {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.text += &format!("# HELP turnguard_{name} {help}\n# TYPE turnguard_{name} {kind}\n");
        self.family = name;
        self
    }

    fn by_agent<T: Display>(&mut self, read: impl Fn(&AgentStatus) -> Option<T>) {
        for agent in self.agents {
            if let Some(value) = read(agent) {
                self.sample(&[("agent", &agent.name)], value);
            }
        }
    }

    fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) -> &mut Self {
        let label = |(name, value): &(&str, &str)| {
            let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{name}=\"{value}\"")
        };
        let labels = labels.iter().map(label).collect::<Vec<_>>().join(",");
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        self.text += &format!("turnguard_{}{labels} {value}\n", self.family);
        self
    }
}
