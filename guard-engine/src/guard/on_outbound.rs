//! The egress proxy asks about a host, a request or an address. Each is an effect of its call, judged as the kernel would.

use std::hash::BuildHasher;
use std::time::Duration;

use super::agent::Agent;
use super::host::HostState;
use super::input::EventSource;
use super::on_events;
use crate::effects::{
    ANY_PROGRAM, Effect, FixedRule, Footprint, Operation, Pattern, Ruling, Target, exact_rule,
};
use crate::egress::{Outbound, OutboundStage, Passage, ProxyClient, Zone};
use crate::ids::ContextId;

/// So many permitted effects are remembered to be in the history, which then gets no repeat of them.
const MOST_RECORDED: usize = 4096;

/// The context that a client acts in now.
pub fn context_of(agent: &Agent, client: &ProxyClient) -> Option<ContextId> {
    client.holder.and_then(|it| agent.contexts.present(it)).or(client.inherited)
}

/// The client's context, and the evidence of its calls, are in memory.
pub fn on_outbound(
    agent: &mut Agent,
    host: &mut HostState,
    client: &ProxyClient,
    (outbound, stage): (Outbound, OutboundStage),
) -> Passage {
    agent.expire(host);
    let (is_learning, is_enforced) = (agent.is_learning(host.now), agent.is_enforced(host));
    let (mut passage, judged) = sort(agent, host, client, outbound, stage);
    let Some((operation, target, fixed)) = judged else { return passage };
    let mut effect = effect_of(client, operation, target);
    agent.mask(&mut effect);
    let names_secret = effect.attempt;
    effect.ruling = match fixed {
        _ if stage == OutboundStage::AskedWithoutProxy && is_enforced => {
            Ruling::Fixed(FixedRule::ProxyDown)
        }
        Some(rule) => Ruling::Fixed(rule),
        None if is_learning => Ruling::Learning,
        None if has_precedent(agent, client, &effect) => Ruling::Precedent,
        None => Ruling::NoPrecedent,
    };
    let is_trial = effect.ruling == Ruling::NoPrecedent
        && context_of(agent, client).is_some_and(|it| agent.contexts.is_trial(it, &agent.calls));
    effect.blocked = effect.ruling.denies() && is_enforced && !is_trial;
    effect.attempt = effect.blocked || names_secret;
    passage.teaches = effect.ruling == Ruling::Learning;
    if passage.teaches != (stage == OutboundStage::Done) {
        return passage;
    }

    let context = context_of(agent, client);
    let branch = if context == client.inherited { client.branch } else { 0 };
    let key = (client.tree, context, branch, &effect.target, &effect.process.program);
    if agent.recorded_outbound.len() >= MOST_RECORDED {
        agent.recorded_outbound.clear();
    }
    let key = agent.recorded_outbound.hasher().hash_one(key);
    if effect.ruling.denies() || agent.recorded_outbound.insert(key) {
        passage.refusal = effect.blocked.then(|| refusal(&effect));
        let source = EventSource {
            agent: client.agent,
            tree: client.tree,
            context,
            branch,
            since_boot: Duration::ZERO,
        };
        let events = vec![super::KernelEvent::Effect(source, effect)];
        on_events::on_events(agent, host, events, host.now.as_microsecond());
    }
    passage
}

fn effect_of(client: &ProxyClient, operation: Operation, target: Target) -> Effect {
    Effect {
        operation,
        target,
        process: client.process.clone(),
        ruling: Ruling::Learning,
        blocked: false,
        attempt: false,
    }
}

/// How the traffic is to be handled and, if there is one to judge, its effect with any fixed rule that it meets.
fn sort(
    agent: &Agent,
    state: &HostState,
    client: &ProxyClient,
    outbound: Outbound,
    stage: OutboundStage,
) -> (Passage, Option<(Operation, Target, Option<FixedRule>)>) {
    let (settings, name, baseline) = (&state.settings, &agent.record.name, agent.layers.in_force());
    let has_secret =
        |host: &str, port| settings.secret_hosts_of(name).any(|it| it.matches(host, port));
    let footprints = || baseline.footprints().map(|it| it.1).chain([baseline.runtime()]);
    let has_rules =
        |host: &str, port| footprints().any(|it| it.requests_to(host, port).next().is_some());
    let may_connect = |host: &str, port| {
        let (operation, target) = (Operation::Connect, Target::Proxied { host: host.into(), port });
        let mut rules = footprints().chain(tree_hosts(agent, client)).flat_map(Footprint::rules);
        let pattern = Pattern::Host(host.into(), port);
        rules.any(|it| it.pattern == pattern)
            || has_precedent(agent, client, &effect_of(client, operation, target))
    };
    let connect = |host: String, port| {
        // It would take the agent anywhere.
        let is_upstream =
            settings.upstream_proxy.as_ref().is_some_and(|it| (&it.0, it.1) == (&host, port));
        Some((
            Operation::Connect,
            Target::Proxied { host, port },
            is_upstream.then_some(FixedRule::PastProxy),
        ))
    };
    let mut passage = Passage::default();
    let judged = match outbound {
        Outbound::Host { host, port } => {
            passage.gets_secrets = has_secret(&host, port);
            let is_opened = (passage.gets_secrets || has_rules(&host, port))
                && stage != OutboundStage::AskedWithoutProxy;
            passage.opened_as = settings.proxied_as(name).filter(|_| is_opened).map(Into::into);
            passage.is_web = is_opened || agent.web_ports.contains_key(&port);
            connect(host, port).filter(|_| passage.opened_as.is_none())
        }
        Outbound::Request(request) => {
            let (host, port) = (&*request.host, request.port);
            passage.gets_secrets = has_secret(host, port);
            // A secret that is given to a sealed agent must not close a host that it could reach.
            let is_new = || agent.is_learning(state.now) || !may_connect(host, port);
            match has_rules(host, port) || (passage.gets_secrets && is_new()) {
                true => Some((Operation::Request, Target::Request(Box::new(request)), None)),
                false => connect(request.host, port),
            }
        }
        Outbound::Address { host, port, address } => {
            let is_literal = host == crate::effects::address_name(address);
            let reach =
                |zone| Some((Operation::Reach, Target::Name(format!("{host}@{zone}")), None));
            match Zone::of(address, &settings.credential_addresses) {
                Zone::Metadata => {
                    let target = Target::Host { name: None, address, port };
                    Some((Operation::Connect, target, Some(FixedRule::Credential)))
                }
                _ if is_literal => None,
                Zone::Public => None,
                // The user's own settings name this registry or remote.
                Zone::Private
                    if tree_hosts(agent, client)
                        .flat_map(Footprint::rules)
                        .any(|it| it.pattern == Pattern::Host(host.clone(), port)) =>
                {
                    None
                }
                Zone::Private => reach("private"),
                Zone::Loopback => reach("loopback"),
            }
        }
        Outbound::Fronting { host, port, named } => {
            let target = Target::Name(format!("{named} through {host}:{port}"));
            Some((Operation::Connect, target, Some(FixedRule::Fronting)))
        }
    };
    (passage, judged)
}

fn tree_hosts<'a>(agent: &'a Agent, client: &ProxyClient) -> impl Iterator<Item = &'a Footprint> {
    let own = agent
        .record
        .tree_hosts
        .iter()
        .filter(|it| it.0 == client.tree && agent.layers.profile.is_some());
    own.flat_map(|(_, hosts)| &hosts[..1 + usize::from(client.is_runtime)])
}

fn has_precedent(agent: &Agent, client: &ProxyClient, effect: &Effect) -> bool {
    let access = effect.operation.needs()[0];
    let for_any = Effect {
        process: crate::effects::Process { program: Some(ANY_PROGRAM.into()), ..effect.process },
        ..effect.clone()
    };
    let needed =
        Vec::from_iter([effect, &for_any].into_iter().filter_map(|it| exact_rule(access, it)));

    let context = context_of(agent, client);
    let in_context = context.and_then(|it| agent.contexts.get(it)).map_or(&[][..], |it| &it.calls);
    let calls = || in_context.iter().filter_map(|it| agent.calls.get(it.number));
    let baseline = agent.layers.in_force();
    // A child that was started for a call has only that call's rules, unless the runtime's own work goes on beside it.
    let keeps_runtimes = context.is_none()
        || context != client.inherited
        || in_context.iter().any(|it| it.channel.is_shared());
    let of_tools = calls().filter_map(|call| baseline.footprint(&call.tool));
    let mut footprints =
        of_tools.chain(keeps_runtimes.then(|| baseline.runtime())).chain(tree_hosts(agent, client));
    let mut grants = calls().filter_map(|call| call.open()).flat_map(|open| &open.grants);
    footprints.any(|footprint| needed.iter().any(|it| footprint.covers(it)))
        || grants.any(|grant| needed.contains(grant))
}

/// For the body of the answer, which a model may read.
fn refusal(effect: &Effect) -> String {
    let why = match effect.ruling {
        Ruling::Fixed(FixedRule::ProxyDown) => {
            "its egress proxy is down. An operator should see `systemctl status turnguard-egress`"
        }
        Ruling::Fixed(FixedRule::Fronting) => "a connection to one host named another",
        Ruling::Fixed(FixedRule::PastProxy) => "another proxy would hide the real host",
        Ruling::Fixed(_) => "that address hands out credentials",
        _ if effect.operation == Operation::Reach => {
            "this name leads to an address inside the network, and that has no precedent"
        }
        _ => "this agent has no precedent for it here",
    };
    format!(
        "turnguard denied {} {} ({}): {why}.",
        effect.operation,
        effect.target,
        effect.ruling.name()
    )
}
