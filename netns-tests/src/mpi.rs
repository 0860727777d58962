//! Open MPI jobs whose hosts are two network namespaces.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::Process;

/// Open MPI over UCX, with nothing but verbs between ranks.
pub const OVER_UCX: &str =
    "--mca pml ucx --mca osc ucx --mca btl self -x UCX_TLS=rc_verbs,ud_verbs,self";
/// The same over libfabric.
pub const OVER_LIBFABRIC: &str = "--mca pml cm --mca mtl ofi --mca osc pt2pt --mca btl self --mca mtl_ofi_provider_include verbs";

/// `programs/collectives.c`, and a stand-in for ssh.
pub struct Mpi {
    directory: TempDir,
    first: String,
}

impl Mpi {
    /// For the namespaces at these paths, which have the addresses 198.18.0.1 and 198.18.0.2.
    pub fn new([first, second]: [String; 2]) -> Self {
        let directory = TempDir::new().unwrap();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/programs/collectives.c");
        let mut cc = Command::new("mpicc");
        cc.args(["-O2", "-Wall", "-Wextra", "-Werror", source, "-o", "collectives"]);
        Process::run(cc.current_dir(&directory)).success();
        // Open MPI takes hosts of one name for one host.
        let agent = format!(
            "#!/bin/sh\nshift\nexec nsenter --net={second} unshare --uts sh -c \"hostname second; $*\"\n"
        );
        fs::write(directory.path().join("script"), agent).unwrap();
        // By another process, since one that a test forks meanwhile would keep the file busy.
        Process::run(Command::new("cp").args(["script", "agent"]).current_dir(&directory))
            .success();
        fs::set_permissions(directory.path().join("agent"), Permissions::from_mode(0o755)).unwrap();
        Self { directory, first }
    }

    /// A job with `ranks` on each host. With `run`, each rank is under that `anyrdma` and its flags.
    pub fn job(
        &self,
        ranks: u32,
        flags: &str,
        run: Option<(&Path, &str)>,
        arguments: &str,
    ) -> Command {
        let mut command = self.launch(ranks, flags);
        if let Some((anyrdma, settings)) = run {
            command.arg(anyrdma).arg("run").args(settings.split_whitespace()).arg("--");
        }
        command.arg(self.directory.path().join("collectives")).args(arguments.split_whitespace());
        command
    }

    /// The same `mpirun`, with no program yet.
    pub fn launch(&self, ranks: u32, flags: &str) -> Command {
        let (mut command, directory) = (Command::new("nsenter"), self.directory.path());
        command.arg(format!("--net={}", self.first)).env("TMPDIR", directory);
        command
            .args(["mpirun", "--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent"])
            .arg(directory.join("agent"));
        command
            .args(["--host", &format!("198.18.0.1:{ranks},198.18.0.2:{ranks}")])
            .args(flags.split_whitespace());
        command
    }
}
