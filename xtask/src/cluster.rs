//! Runs tests/tests/cluster on this machine, with a guest as the cluster's node.

use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::guest::{Guest, Kernel, image};
use crate::process::{Run, step};
use crate::{guest_tests, oci, package, setup, test, workspace};

const TOOLS: &str =
    "kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16";
/// The tests leave scripts in the shared folder, and the guest runs each.
const SERVE: &str = "cp -r /mnt/bin /usr/local/; sh /mnt/tests/node/serve.sh";

#[derive(clap::Args, Default)]
pub struct Args {
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let (archive, fetched) = thread::scope(|scope| {
        let fetching = scope
            .spawn(|| anyhow::Ok((image::prepare_node()?, setup::conda("kubernetes", TOOLS)?)));
        (oci::build(Arch::Amd64), fetching.join().expect("set-up does not panic"))
    });
    let ((disk, tools), package) = (fetched?, package::build(Arch::Amd64)?);
    setup::system(&[("openssl", "openssl")])?;
    let mut programs = step("Building the cluster tests", || {
        guest_tests::programs(Arch::Amd64, &["--test", "cluster"])
    })?;
    let tests =
        programs.extract_if(.., |it| it.0 == "cluster").next().context("no cluster tests")?.1;

    let mut guest = Guest::new(Kernel::V6_12)?;
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let network = format!("user,id=node,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:{port}");
    guest.qemu_args.extend(
        ["-m", "4G", "-device", "virtio-net-pci,netdev=node,romfile=", "-netdev", &network]
            .map(Into::into),
    );
    guest.image = Some(disk);
    guest.stage(&package, &programs)?;
    guest.mount("tests", &workspace().join("tests"))?;
    guest.mount("kubernetes", &tools)?;
    fs::copy(archive?, guest.shared().join("turnguard.tar"))?;

    let binary = package::binary(Arch::HOST)?;
    let mut command = Command::new(tests);
    command.args(["--test-threads=1", "--nocapture"]).args(&args.filters);
    command.env(
        "PATH",
        format!("{}:{}:{}", tools.display(), setup::helm()?.display(), env::var("PATH")?),
    );
    command
        .env("TURNGUARD_NODE_FOLDER", guest.shared())
        .env("TURNGUARD_KUBELET_PORT", port.to_string());
    command
        .env("TURNGUARD_BIN", binary)
        .env("TURNGUARD_PYTHON", test::python_tools()?.join("python"));
    thread::scope(|scope| {
        let node = scope.spawn(|| {
            let outcome = guest.run(&[SERVE], &mut |line| eprintln!("[node] {line}"));
            fs::write(guest.shared().join("gone"), "")?;
            outcome
        });
        let passed = step("Running the cluster tests", || command.run());
        fs::write(guest.shared().join("done"), "")?;
        node.join().expect("the rig does not panic").and(passed)
    })
}
