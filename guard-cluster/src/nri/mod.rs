//! The NRI plugin, which the container runtime tells of each container before it starts.
//!
//! A runtime goes on without a plugin that is gone or slow. So this runs outside the pod, and never waits long for it.

mod messages;
mod wire;

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use guard_engine::pods::{Container, ContainerFacts};
use guard_engine::story::Pod;
use prost::Message;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use turnguard::clients::INSTALLED;
use turnguard::{containers, paths};

use self::messages::*;
use crate::host::{self, PluginClaim};
use crate::notice::PluginNotice;

const SOCKET: &str = "/var/run/nri/nri.sock";
/// Has the number of a connected socket, when the runtime starts the plugin.
const SOCKET_VARIABLE: &str = "NRI_PLUGIN_SOCKET";
/// A plugin stays so long after another has taken over, which is more than the runtime takes to use that one.
const HANDOVER: Duration = Duration::from_secs(5);
/// The runtime takes less than this to create a container.
const CREATION: Duration = Duration::from_secs(300);
/// As containerd and CRI-O name it.
const IMAGE_ANNOTATIONS: [&str; 2] =
    ["io.kubernetes.cri.image-name", "io.kubernetes.cri-o.ImageName"];
/// gRPC's codes.
const FAILED_PRECONDITION: i32 = 9;
const UNIMPLEMENTED: i32 = 12;

pub fn is_started_by_runtime() -> bool {
    std::env::var_os(SOCKET_VARIABLE).is_some()
}

fn connect() -> Result<UnixStream> {
    let Ok(number) = std::env::var(SOCKET_VARIABLE) else {
        let fix = "fix: turn NRI on in the container runtime, as docs/kubernetes.md shows";
        return UnixStream::connect(SOCKET)
            .map_err(|it| anyhow::anyhow!("cannot reach {SOCKET}: {it}\n  {fix}"));
    };
    Ok(pidfd_getfd(
        pidfd_open(getpid(), PidfdFlags::empty())?,
        number.parse()?,
        PidfdGetfdFlags::empty(),
    )?
    .into())
}

pub fn serve() -> Result<()> {
    host::make_folders()?;
    let mut socket = connect()?;
    let payload =
        RegisterPluginRequest { plugin_name: "turnguard".into(), plugin_idx: "10".into() }
            .encode_to_vec();
    let (service, method) = ("nri.pkg.api.v1alpha1.Runtime".into(), "RegisterPlugin".into());
    socket.write_all(&wire::first_request(&RpcRequest {
        service,
        method,
        payload,
        timeout_nano: 0,
    }))?;
    socket.set_read_timeout(Some(HANDOVER / 5))?;

    let (mut plugin, mut reader) = (NriPlugin::default(), wire::RequestReader::default());
    let (mut buffer, mut last_in_charge) = (vec![0; 64 << 10], Instant::now());
    while last_in_charge.elapsed() < HANDOVER {
        match socket.read(&mut buffer) {
            Ok(0) => break,
            Ok(length) => {
                for (stream, request) in reader.push(&buffer[..length])? {
                    socket.write_all(&wire::response(stream, &plugin.respond(&request)))?;
                }
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }
        if !plugin.claim.as_ref().is_some_and(PluginClaim::is_lost) {
            last_in_charge = Instant::now();
        }
    }
    Ok(())
}

#[derive(Default)]
struct NriPlugin {
    /// What has come so far of the runtime's first list.
    listed: SynchronizeRequest,
    claim: Option<PluginClaim>,
}

fn describe(pod: &PodSandbox, container: &NriContainer) -> Pod {
    let image = IMAGE_ANNOTATIONS.iter().find_map(|it| container.annotations.get(*it).cloned());
    let PodSandbox { namespace, name, uid, .. } = pod.clone();
    Pod {
        namespace,
        name,
        uid,
        container: container.name.clone(),
        image: image.unwrap_or_default(),
    }
}

fn as_agent(pod: &PodSandbox, container: &NriContainer) -> Option<Result<Container>> {
    let (PodSandbox { labels, annotations, .. }, NriContainer { id, linux, .. }) = (pod, container);
    Container::of(ContainerFacts {
        id,
        pod: describe(pod, container),
        labels,
        annotations,
        cgroups_path: &linux.cgroups_path,
    })
}

fn add(all: &mut Vec<Container>, container: Container) {
    if all.iter().all(|it| it.id != container.id) {
        all.push(container);
    }
}

impl NriPlugin {
    fn respond(&mut self, request: &RpcRequest) -> RpcResponse {
        let failure = |code, message| RpcResponse {
            status: Some(RpcStatus { code, message }),
            payload: Vec::new(),
        };
        match self.answer(request) {
            Ok(Some(payload)) => RpcResponse { status: Some(RpcStatus::default()), payload },
            Ok(None) => failure(UNIMPLEMENTED, request.method.clone()),
            Err(error) => failure(FAILED_PRECONDITION, format!("{error:#}")),
        }
    }

    fn answer(
        &mut self,
        RpcRequest { method, payload, timeout_nano, .. }: &RpcRequest,
    ) -> Result<Option<Vec<u8>>> {
        let payload = &payload[..];
        Ok(Some(match &**method {
            "Configure" => {
                // An older runtime sends no first list to a plugin that it has started.
                if is_started_by_runtime() {
                    self.claim = Some(PluginClaim::take()?);
                }
                ConfigureResponse { events: EVENTS }.encode_to_vec()
            }
            "Synchronize" => {
                self.listed.more = false;
                self.listed.merge(payload)?;
                self.synchronize()?.encode_to_vec()
            }
            "CreateContainer" => {
                let patience =
                    Duration::from_nanos(*timeout_nano / 2).max(Duration::from_millis(100));
                let adjust = self.create(&ContainerRequest::decode(payload)?, patience)?;
                CreateContainerResponse { adjust }.encode_to_vec()
            }
            "RemoveContainer" => self.remove(&ContainerRequest::decode(payload)?.container.id),
            "StateChange" => self.remove(&StateChangeEvent::decode(payload)?.container.id),
            "Shutdown" => Vec::new(),
            _ => return Ok(None),
        }))
    }

    fn synchronize(&mut self) -> Result<SynchronizeResponse> {
        if self.listed.more {
            return Ok(SynchronizeResponse { more: true });
        }
        let SynchronizeRequest { pods, containers, .. } = std::mem::take(&mut self.listed);
        let agents = containers.iter().filter_map(|it| {
            as_agent(pods.iter().find(|pod| pod.id == it.pod_sandbox_id)?, it)?.ok()
        });
        // The runtime can leave out a container that it is creating, which the plugin before this one has just listed.
        let age =
            paths::containers().metadata().and_then(|it| it.modified()).map(|it| it.elapsed());
        let is_recent = matches!(age, Ok(Ok(age)) if age < CREATION);
        containers::change(|all| {
            all.retain(|_| is_recent);
            agents.for_each(|it| add(all, it));
        })?;
        self.claim = Some(PluginClaim::take()?);
        // A pod that is away reads the list when it is back.
        let _ = PluginNotice::Changed.send();
        Ok(SynchronizeResponse { more: false })
    }

    fn create(
        &mut self,
        ContainerRequest { pod, container }: &ContainerRequest,
        patience: Duration,
    ) -> Result<Option<ContainerAdjustment>> {
        let Some(agent) = as_agent(pod, container) else { return Ok(None) };
        let enrolled = match agent {
            Ok(agent) => containers::change(|all| add(all, agent.clone()))
                .and_then(|_| PluginNotice::Starting(agent).ask(patience)),
            Err(error) if host::is_enforcing() => Err(error),
            Err(error) => {
                let _ =
                    PluginNotice::Unguarded(describe(pod, container), format!("{error:#}")).send();
                return Ok(None);
            }
        };
        if enrolled.is_err() && host::is_enforcing() {
            self.remove(&container.id);
            enrolled.context("turnguard enforces, and cannot guard this container yet")?;
        }
        let wanted = [
            (paths::run_folder().display().to_string(), None),
            (INSTALLED.to_owned(), Some(host::CHANNEL_PROGRAM)),
        ];
        // During an upgrade, the plugin before this one has added them.
        let missing = wanted
            .into_iter()
            .filter(|(path, _)| container.mounts.iter().all(|it| it.destination != *path));
        let mounts = missing.map(|(destination, source)| NriMount {
            source: source.map_or_else(|| destination.clone(), Into::into),
            destination,
            kind: "bind".into(),
            options: ["rbind", "rprivate", "ro", "nosuid"].map(Into::into).into(),
        });
        Ok(Some(ContainerAdjustment { mounts: mounts.collect() }))
    }

    /// Returns the empty answer.
    fn remove(&mut self, id: &str) -> Vec<u8> {
        if containers::change(|all| all.retain(|it| it.id != id)).unwrap_or(false) {
            let _ = PluginNotice::Changed.send();
        }
        Vec::new()
    }
}
