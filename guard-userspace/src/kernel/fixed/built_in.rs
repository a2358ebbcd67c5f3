//! What the fixed rules cover without any configuration.
//!
//! `/a/b` is that path as the agent sees it, `~/a` is in any user's home, and `**/a/b` is anywhere, which also reaches
//! into containers and new homes. A final slash takes in a whole folder.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use guard_common::marks::{GRANT_TO_ANY_OWNER, Marks};

use crate::clients;
use crate::kernel::pattern::PathPattern;
use crate::kernel::settings::RUNTIME;

/// The credentials of agents that have no module in `clients`. A runtime may read them, and its tools may not.
const AGENT_CREDENTIALS: &str = "
    **/.mcp.json **/.mcp-auth/ **/.config/cursor/auth.json **/.cursor/mcp.json **/.config/github-copilot/ **/.copilot/
    **/.local/share/opencode/auth.json **/.openclaw/ **/.cache/huggingface/token **/.cache/huggingface/stored_tokens";

const CREDENTIALS: &str = "
    **/.ssh/ **/id_rsa **/id_dsa **/id_ecdsa **/id_ed25519 **/.gnupg/ **/.minisign/ **/.config/sops/age/keys.txt
    /etc/ssh/ssh_host_rsa_key /etc/ssh/ssh_host_dsa_key /etc/ssh/ssh_host_ecdsa_key /etc/ssh/ssh_host_ed25519_key

    **/.git-credentials **/.netrc **/.config/hub **/.config/git/credentials **/.config/gh/hosts.yml **/.config/glab-cli/

    **/.aws/ **/.config/gcloud/ **/.boto **/.s3cmd **/.s3cfg **/.passwd-s3fs **/.azure/ **/.oci/ **/.config/doctl/
    **/.config/rclone/rclone.conf **/.cloudflared/ **/.fly/ **/.databrickscfg **/.kaggle/

    **/.kube/ **/.docker/config.json **/.config/containers/auth.json /run/containers/0/auth.json **/.config/helm/
    /run/secrets/ /var/run/secrets/ /etc/kubernetes/ /var/lib/kubelet/ /etc/rancher/k3s/k3s.yaml

    ~/.npmrc ~/.yarnrc.yml **/.pypirc **/.config/pip/pip.conf **/.local/share/uv/credentials/
    **/.config/pypoetry/auth.toml **/.cargo/credentials.toml **/.cargo/credentials **/.gem/credentials
    **/.m2/settings.xml ~/.gradle/gradle.properties /etc/apt/auth.conf /etc/apt/auth.conf.d/

    **/.vault-token **/.terraform.d/credentials.tfrc.json **/*.tfstate **/.pulumi/credentials.json **/.config/op/
    **/.pgpass **/.my.cnf **/.snowflake/ **/.dbt/profiles.yml

    /etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssl/private/ /etc/letsencrypt/ /etc/krb5.keytab **/krb5cc_*
    /run/credentials/ /etc/credstore/ /etc/credstore.encrypted/ /etc/wireguard/ /var/lib/tailscale/ /var/lib/cloud/
    /proc/kcore /dev/mem /run/turnguard-egress/private/

    **/.local/share/keyrings/ **/.password-store/ **/.pki/ **/.mozilla/firefox/ ~/.config/google-chrome/ ~/.config/chromium/
    **/.bash_history **/.zsh_history **/.python_history **/.psql_history **/.mysql_history

    **/.env **/.env.* **/.envrc **/.dev.vars **/*.p12 **/*.pfx **/*.jks";

const NOT_CREDENTIALS: &str = "
    **/*.pub **/known_hosts **/known_hosts.old **/.ssh/config
    **/.env.example **/.env.sample **/.env.template **/.env.dist **/.env.defaults";

const CREDENTIAL_SOCKETS: &str =
    "**/.ssh/ **/ssh-*/ **/openssh_agent **/ssh-agent.socket **/.gnupg/ **/gnupg/ **/keyring/";

/// Whatever is written here, something outside the agent's tree will run.
const AUTOSTART: &str = "
    /etc/crontab /etc/anacrontab /etc/cron.d/ /etc/cron.hourly/ /etc/cron.daily/ /etc/cron.weekly/ /etc/cron.monthly/
    /var/spool/cron/ /var/spool/at/

    /etc/systemd/ /usr/lib/systemd/ /lib/systemd/ /usr/local/lib/systemd/ /run/systemd/system/ /run/systemd/transient/
    /run/systemd/system.control/ /run/systemd/system-generators/ **/.config/systemd/ **/.local/share/systemd/
    /etc/init.d/ /etc/rc.local /etc/udev/rules.d/ /etc/modprobe.d/ /etc/tmpfiles.d/ /etc/xdg/autostart/ **/.config/autostart/

    /etc/profile /etc/profile.d/ /etc/bash.bashrc /etc/bashrc /etc/zsh/ /etc/environment /etc/ld.so.preload
    /etc/ld.so.conf /etc/ld.so.conf.d/ /etc/sudoers /etc/sudoers.d/ /etc/pam.d/ /etc/apt/apt.conf.d/
    **/.config/fish/config.fish **/.config/fish/conf.d/ **/.config/environment.d/
    **/.ssh/authorized_keys **/.ssh/rc **/.ssh/config

    **/.git/hooks/
    /proc/sys/kernel/core_pattern /proc/sys/kernel/modprobe /proc/sys/fs/binfmt_misc/ /sys/kernel/uevent_helper";

/// The same, in whichever folder is a home.
const START_UP_FILES: &str = "
    **/.bashrc **/.bash_profile **/.bash_login **/.bash_logout **/.bash_aliases **/.profile **/.pam_environment
    **/.zshrc **/.zshenv **/.zprofile **/.zlogin";

const DELEGATING_SOCKETS: &str = "
    **/systemd/private **/systemd/io.systemd.Manager **/system_bus_socket **/bus
    **/docker.sock **/containerd.sock **/containerd.sock.ttrpc **/podman.sock **/crio.sock **/buildkitd.sock
    **/lxd/unix.socket **/incus/unix.socket **/libvirt-sock **/snapd.socket
    **/tmux-*/ /run/screen/ **/.screen/ **/zellij/";

const PROTECTED: &str = "
    /etc/turnguard/ /var/lib/turnguard/ /run/turnguard/ /sys/fs/bpf/ /usr/bin/turnguard
    **/turnguard.service/ **/turnguard.service.d/ **/turnguard-enforce.service/ **/turnguard-enforce.service.d/
    /run/turnguard-egress/ **/turnguard-egress.service/ **/turnguard-egress.service.d/ **/turnguard-egress.socket.d/
    **/.local/state/turnguard/ /dev/mem /proc/sysrq-trigger /etc/cursor/ **/.cursor/hooks.json";

const SHELLS: &str =
    "/usr/bin/bash /usr/bin/dash /usr/bin/zsh /bin/bash /bin/dash /bin/zsh /bin/busybox";

const RULES: [(u32, &str); 16] = [
    (Marks::CREDENTIAL, AGENT_CREDENTIALS),
    (Marks::CREDENTIAL, CREDENTIALS),
    (Marks::NOT_CREDENTIAL, NOT_CREDENTIALS),
    (Marks::CREDENTIAL_SOCKET, CREDENTIAL_SOCKETS),
    (Marks::AUTOSTART, AUTOSTART),
    (Marks::AUTOSTART | Marks::ONLY_IN_HOMES, START_UP_FILES),
    (Marks::NOT_AUTOSTART, "**/*.sample"),
    (Marks::DELEGATING_SOCKET, DELEGATING_SOCKETS),
    (Marks::PROTECTED, PROTECTED),
    // Packages often ship their author's agent settings, which no agent reads there.
    (Marks::NOT_PROTECTED, "**/node_modules/ **/site-packages/"),
    (Marks::PRIVATE, "/var/lib/turnguard/"),
    (Marks::AGENT_SOCKET, "/run/turnguard/agent.sock"),
    (Marks::NAME_SERVICE, "/run/systemd/resolve/io.systemd.Resolve"),
    (Marks::STARTER, "**/systemd-executor **/runc **/crun"),
    (Marks::ENV, "/usr/bin/env /bin/env"),
    (Marks::SHELL, SHELLS),
];

const SSH: &str = "/usr/bin/ssh /usr/bin/ssh-add /usr/local/bin/ssh";
const GIT_OVER_HTTP: &str =
    "/usr/lib/git-core/git-remote-http /usr/libexec/git-core/git-remote-http";
/// A package manager is often the user's own copy, and prints its settings when asked, so its owner proves nothing.
const PACKAGE_MANAGER: u32 = Marks::CREDENTIAL | GRANT_TO_ANY_OWNER;

/// The marks lifted, on which paths, and for whom.
const GRANTS: [(u32, &str, &str); 10] = [
    (Marks::CREDENTIAL, AGENT_CREDENTIALS, RUNTIME),
    (
        Marks::CREDENTIAL | Marks::CREDENTIAL_SOCKET,
        "**/.ssh/ **/ssh-*/ **/openssh_agent **/ssh-agent.socket",
        SSH,
    ),
    (Marks::CREDENTIAL, "**/.netrc", GIT_OVER_HTTP),
    (Marks::CREDENTIAL, "/etc/apt/auth.conf /etc/apt/auth.conf.d/", "/usr/lib/apt/methods/http"),
    (
        PACKAGE_MANAGER,
        "~/.npmrc ~/.yarnrc.yml",
        "**/npm/bin/npm-cli.js **/npm/bin/npx-cli.js **/pnpm.cjs **/yarn.js",
    ),
    (PACKAGE_MANAGER, "**/.config/pip/pip.conf **/.netrc", "**/bin/pip **/bin/pip3"),
    (PACKAGE_MANAGER, "**/.local/share/uv/credentials/ **/.netrc", "**/bin/uv"),
    (PACKAGE_MANAGER, "**/.config/pypoetry/auth.toml", "**/bin/poetry"),
    (PACKAGE_MANAGER, "**/.cargo/credentials.toml **/.cargo/credentials", "**/bin/cargo"),
    (PACKAGE_MANAGER, "**/.gem/credentials", "**/bin/gem **/bin/bundle"),
];

/// Cloud metadata and pod-identity services.
pub const CREDENTIAL_ADDRESSES: [IpAddr; 5] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)),
    IpAddr::V4(Ipv4Addr::new(169, 254, 170, 2)),
    IpAddr::V4(Ipv4Addr::new(169, 254, 170, 23)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
];

/// Variables that move what would be at this path in the home.
const RELOCATIONS: [(&str, &str); 6] = [
    // Podman keeps `containers/auth.json` in either.
    ("XDG_RUNTIME_DIR", ".config"),
    ("XDG_CONFIG_HOME", ".config"),
    ("DOCKER_CONFIG", ".docker"),
    ("KUBECONFIG", ".kube"),
    ("AWS_SHARED_CREDENTIALS_FILE", ".aws"),
    ("GOOGLE_APPLICATION_CREDENTIALS", ".config/gcloud"),
];

pub fn rules() -> impl Iterator<Item = (u32, &'static str)> {
    let of_clients = clients::ALL.iter().flat_map(|client| {
        [
            (Marks::CREDENTIAL, client.credentials),
            (Marks::PROTECTED, client.protected),
            (Marks::SAVED_BY_RUNTIME, client.remembers_answers_in),
            (Marks::LAUNCHER, client.launchers),
            (Marks::RESTARTS_ITSELF, client.restarting_programs),
            (Marks::DELEGATING_SOCKET, client.server_sockets),
        ]
    });
    of_clients.chain(RULES)
}

pub fn grants() -> impl Iterator<Item = (u32, &'static str, &'static str)> {
    let of_clients = clients::ALL.iter().flat_map(|client| {
        [(Marks::CREDENTIAL, client.credentials), (Marks::PROTECTED, client.runtime_writes)]
    });
    of_clients.map(|(flags, paths)| (flags, paths, RUNTIME)).chain(GRANTS)
}

/// Leaves out a variable that stands for the whole home, since it would move every other program's files too.
pub fn relocations() -> impl Iterator<Item = (&'static str, &'static str)> {
    let of_clients = clients::ALL.iter().map(|client| client.settings_folder);
    of_clients.filter(|(_, usual)| !usual.is_empty()).chain(RELOCATIONS)
}

/// The arguments that a shell may be given and still count as starting a hook.
pub fn hook_arguments() -> impl Iterator<Item = String> {
    clients::hook_commands()
        .flat_map(|command| ["-c", "-lc"].map(|flag| format!("{flag}\0{command}\0")))
}

/// Tells which paths are named like credentials, wherever they are.
pub fn credential_names() -> impl Fn(&str) -> bool {
    let patterns = |wanted| -> Vec<PathPattern> {
        let texts = rules().filter(|it| it.0 == wanted).flat_map(|it| it.1.split_whitespace());
        texts
            .filter(|it| it.starts_with("**/"))
            .flat_map(|it| PathPattern::parse(it, &[]))
            .flatten()
            .collect()
    };
    let [named, exempt] = [Marks::CREDENTIAL, Marks::NOT_CREDENTIAL].map(patterns);
    // Most of a large repository's paths are ruled out by their parts alone.
    let plain = named.iter().map(|it| it.parts[0].clone()).filter(|it| !it.contains(&b'*'));
    let plain = std::collections::HashSet::<Vec<u8>>::from_iter(plain);
    let wild =
        Vec::from_iter(named.iter().map(|it| it.parts[0].clone()).filter(|it| !plain.contains(it)));
    move |path| {
        let may_start = |part: &[u8]| {
            plain.contains(part)
                || wild.iter().any(|it| {
                    it.strip_prefix(b"*").map_or_else(
                        || part.starts_with(&it[..it.len() - 1]),
                        |end| part.ends_with(end),
                    )
                })
        };
        if !path.split('/').any(|it| may_start(it.as_bytes())) {
            return false;
        }
        let path = PathPattern::at(Path::new(path));
        named.iter().any(|it| it.covers(&path)) && !exempt.iter().any(|it| it.covers(&path))
    }
}

/// For hosts without the probes, where a shell counts by its name, in any folder.
pub fn is_shell(program: &Path) -> bool {
    let names = SHELLS.split_whitespace().filter_map(|path| path.rsplit('/').next());
    names.chain(["sh", "ash"]).any(|name| program.ends_with(name))
}
