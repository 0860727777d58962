//! Open MPI with a rank on each host of a fresh veth pair, through us or over its own TCP transport.

use anyhow::{Context, Result, ensure};
use anyrdma_lab::{Pair, Wiring};
use anyrdma_netns_tests::{Mpi, OVER_UCX};

use crate::Args;

/// The median time of a collective in us, on one of our links or else on `tcp`.
pub(crate) fn measure(args: &Args, link: &str, collective: &str) -> Result<f64> {
    let pair = Pair::new(&Wiring::default())?;
    let mpi = Mpi::new([&pair.a, &pair.b].map(|host| host.namespace.path()));
    let (anyrdma, settings) = (args.anyrdma.canonicalize()?, format!("--link {link}"));
    let (flags, run) = match link {
        "tcp" => ("--mca pml ob1 --mca btl tcp,self", None),
        _ => (OVER_UCX, Some((&*anyrdma, &*settings))),
    };
    let output = mpi
        .job(1, &format!("--timeout 60 {flags}"), run, &format!("time {collective}"))
        .output()?;
    ensure!(output.status.success(), "mpirun failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout)?.trim().parse().context("the job gave no figure")
}
