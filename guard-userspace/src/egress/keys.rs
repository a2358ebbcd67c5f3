//! What the helper gives the proxy, and what the proxy makes of it.

use std::collections::BTreeMap;
use std::fs;
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use guard_engine::egress::SecretHost;
use guard_engine::secrets::Scrubber;
use lru::LruCache;
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};

use super::authority::cryptography;
use super::{Authority, ProxyRole};
use crate::egress_settings::EgressSettings;
use crate::locks::locked;
use crate::paths;

const KEPT_CERTIFICATES: NonZeroUsize = NonZeroUsize::new(256).unwrap();

#[derive(Default, Serialize, Deserialize)]
pub struct KeyFile {
    pub settings: EgressSettings,
    pub agents: BTreeMap<String, AgentKeys>,
}

#[derive(Serialize, Deserialize)]
pub struct AgentKeys {
    pub authority: Authority,
    pub secrets: Vec<HeldSecret>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HeldSecret {
    pub placeholder: String,
    pub value: String,
    pub hosts: Vec<SecretHost>,
}

impl KeyFile {
    pub fn read() -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(paths::egress_keys())?)?)
    }
}

pub fn host_roots() -> Vec<CertificateDer<'static>> {
    rustls_native_certs::load_native_certs().certs
}

/// All that the proxy needs to open one host for one agent.
pub struct OpenedHost {
    pub server: Arc<ServerConfig>,
    pub secrets: Vec<HeldSecret>,
    /// Absent without secrets.
    pub scrubber: Option<Arc<Scrubber>>,
}

/// By agent, host and port.
type OpenedHosts = LruCache<(String, String, u16), Arc<OpenedHost>>;

pub struct LoadedKeys {
    pub file: KeyFile,
    opened: Mutex<OpenedHosts>,
    /// For HTTP/2 or HTTP/1.1, and for HTTP/1.1 alone.
    clients: OnceLock<[Arc<ClientConfig>; 2]>,
}

impl LoadedKeys {
    fn new(file: KeyFile) -> Arc<Self> {
        Arc::new(Self {
            file,
            opened: Mutex::new(LruCache::new(KEPT_CERTIFICATES)),
            clients: OnceLock::new(),
        })
    }

    pub fn opened(&self, agent: &str, host: &str, port: u16) -> Result<Arc<OpenedHost>> {
        let open = || {
            let own = self.file.agents.get(agent).context(
                "the proxy has no key for this agent: an operator should see `turnguard status`",
            )?;
            let secrets =
                own.secrets.iter().filter(|it| it.hosts.iter().any(|it| it.matches(host, port)));
            let secrets = Vec::from_iter(secrets.cloned());
            let scrubber = (!secrets.is_empty())
                .then(|| Arc::new(Scrubber::new(secrets.iter().map(|it| &*it.value))));
            anyhow::Ok(Arc::new(OpenedHost {
                server: Arc::new(own.authority.server_for(host)?),
                secrets,
                scrubber,
            }))
        };
        locked(&self.opened).try_get_or_insert((agent.into(), host.into(), port), open).cloned()
    }

    pub fn client(&self, is_http1_only: bool) -> Arc<ClientConfig> {
        let both = self.clients.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(host_roots());
            let config = ClientConfig::builder_with_provider(cryptography())
                .with_safe_default_protocol_versions()
                .expect("ring has the usual versions")
                .with_root_certificates(roots)
                .with_no_client_auth();
            [0, 1].map(|skipped| {
                let mut config = config.clone();
                config.alpn_protocols =
                    ["h2", "http/1.1"].into_iter().skip(skipped).map(Into::into).collect();
                Arc::new(config)
            })
        });
        Arc::clone(&both[usize::from(is_http1_only)])
    }
}

/// The stand-in can read no keys, so the daemon gives it the settings alone.
static STAND_IN_SETTINGS: Mutex<Option<Arc<LoadedKeys>>> = Mutex::new(None);

pub fn configure_stand_in(settings: &EgressSettings) {
    *locked(&STAND_IN_SETTINGS) =
        Some(LoadedKeys::new(KeyFile { settings: settings.clone(), ..KeyFile::default() }));
}

/// A file's inode and time.
type FileStamp = (u64, i64);

pub struct KeyCache {
    role: ProxyRole,
    loaded: Mutex<(Option<FileStamp>, Arc<LoadedKeys>)>,
}

impl KeyCache {
    pub fn new(role: ProxyRole) -> Self {
        Self { role, loaded: Mutex::new((None, LoadedKeys::new(KeyFile::default()))) }
    }

    pub fn current(&self) -> Arc<LoadedKeys> {
        let mut loaded = locked(&self.loaded);
        if self.role == ProxyRole::StandIn {
            return locked(&STAND_IN_SETTINGS).clone().unwrap_or_else(|| Arc::clone(&loaded.1));
        }
        let version = fs::metadata(paths::egress_keys()).ok().map(|it| (it.ino(), it.ctime_nsec()));
        if version != loaded.0 {
            let file = KeyFile::read()
                .inspect_err(|_| eprintln!("cannot read {}", paths::egress_keys().display()));
            *loaded = (version, LoadedKeys::new(file.unwrap_or_default()));
        }
        Arc::clone(&loaded.1)
    }
}
