//! Committed files: the generated ones are current, and what a release stored still opens.
//!
//! tests/fixtures/released has samples of what a release writes. A new format adds to them.

#[path = "../../xtask/src/sources.rs"]
mod sources;

use std::fs;
use std::process::Command;

use sateen_coord::{Client, Host};
use sateen_model::LaunchId;
use sateen_wire::block_on;
use serde_json::json;

use crate::data::checkpoints::digest_after;
use crate::data::parameters::scalars;
use crate::data::tables::digest_after_churn;
use crate::harness::{GATED, PATIENCE, SGD, Site, assert_contains, in_repository};

/// A site that holds a copy of the fixture `name`, as `copy`.
fn site_with(name: &str, copy: &str) -> Site {
    let (site, fixture) = (Site::new(), in_repository("tests/fixtures/released").join(name));
    assert!(
        Command::new("cp").arg("-R").arg(fixture).arg(site.path(copy)).status().unwrap().success()
    );
    site
}

/// A site that holds the contents of the archive `name`, in `folder`.
fn site_from(name: &str, folder: &str) -> Site {
    let (site, archive) = (Site::new(), in_repository("tests/fixtures/released").join(name));
    let archive = flate2::read::GzDecoder::new(fs::File::open(archive).unwrap());
    tar::Archive::new(archive).unpack(site.path(folder)).unwrap();
    site
}

#[test]
fn the_generated_files_are_current() {
    let listed = fs::read_to_string(in_repository(sources::LIST)).unwrap();
    let found = sources::digests(&in_repository("")).unwrap();
    assert!(found == listed, "a source has changed; run `cargo xtask generate`");
}

/// It also pins the hashes that place rows, and their initial values.
#[test]
fn a_checkpoint_opens_and_trains_on() {
    let site = site_from("checkpoint-2-whole.tar.gz", "old");
    assert_eq!(
        site.digest("old"),
        "sha256:21b3674fa34028496fc394bd0b0f5f5852989902e93d1ecc6b194d88826202a8"
    );
    assert_eq!(digest_after(&site, "--resume old", 2, 6), digest_after(&site, "", 2, 6));
}

/// It has two increments with removed rows, candidates, and 16-bit rows. It also pins how those are
/// rounded, and which rows go first.
#[test]
fn a_checkpoint_with_increments_opens_and_trains_on() {
    let site = site_from("checkpoint-2.tar.gz", "old");
    let about = site.json("checkpoint inspect old");
    assert_eq!([&about["format"], &about["increments"], &about["step"]], [2, 2, 12]);
    assert_eq!(
        about["digest"],
        "sha256:a03c7f7f76791dd0e2cc456a69e4ede110c7938413e3726f0536a5a16219269e"
    );
    let resumed = digest_after_churn(&site, "--resume old", 2, 15);
    assert_eq!(resumed, digest_after_churn(&site, "", 2, 15));
}

/// It was saved in the middle of the second piece.
#[test]
fn a_checkpoint_has_the_position_of_its_pieces() {
    let site = site_from("checkpoint-2-pieces.tar.gz", "old");
    let job = site.start_with("--resume old", 1, 1, &[SGD]);
    let pieces = job.trainer(0).pieces("w", 5000, 1024, 1).unwrap();
    assert_eq!(
        Vec::from_iter(pieces.map(|it| it.unwrap().records.start)),
        [1024, 2048, 3072, 4096]
    );
}

/// All its processes were killed on a swap's probation, while shards were being copied.
#[test]
fn a_master_goes_on_from_the_shard_map_in_a_store_of_format_1() {
    let site = site_from("store-1-servers.tar.gz", "home");
    let dir = site.home().job("old").unwrap();
    let mut stored = dir.stored_job().unwrap();
    stored.job.folder = site.path("gone");
    sateen_job_folder::write_versioned(&dir.job_file(), &stored).unwrap();
    site.sateen("master old 0").succeeds();
    // It finds the shards lost, and cannot launch new servers in a folder that has gone.
    site.sateen("wait old").exits(1, "could not be started");
    assert_eq!(site.json("status old")["optimizers"]["default"]["plugin"], "sgd");
}

#[test]
fn job_state_of_format_1_opens() {
    let site = site_from("home-1.tar.gz", "home");
    let status = site.json("status old");
    assert_eq!(json!([status["state"], status["step"]]), json!(["completed", 4]));
    assert_eq!(status["groups"]["workers"]["instances"][0]["state"], "completed");
    assert_contains(site.sateen("logs old workers").succeeds(), "test AUC");
    assert_contains(site.sateen("wait old").succeeds(), "auc: 0.");
    assert_eq!(site.home().job("old").unwrap().stored_job().unwrap().shards, 64);
}

/// Its master was killed in the middle of a scaling, and then its containers completed. Its clock
/// was set a century ahead, so that the scaling's deadline never passes.
#[test]
fn a_master_goes_on_from_a_store_of_format_1() {
    let site = site_from("store-1.tar.gz", "home");
    let shared = site.home().job("old").unwrap().store().join("shared.redb");
    let read = async {
        let host = Host::open(&shared, PATIENCE).unwrap();
        let client = Client::start(host.backend(), LaunchId::default());
        tokio::select! {
            found = client.get("/count") => found.unwrap().unwrap(),
            error = host.run() => panic!("{error}"),
        }
    };
    let count = block_on(read).unwrap();
    assert_eq!((&count.data[..], count.stat.version), (&b"5"[..], 4));

    site.sateen("master old 0").succeeds();
    let status = site.json("status old");
    assert_eq!(
        json!([
            status["state"],
            status["master"]["epoch"],
            status["metrics"],
            status["groups"]["g"]["log_levels"]
        ]),
        json!(["completed", 2, {"count": 5.0}, "debug"])
    );
    assert_contains(site.sateen("events old").succeeds(), "scaled `g` from 1 to 2");
}

#[test]
fn an_optimizer_built_for_1_0_0_runs() {
    let site = site_with("optimizer-1.0.0.wasm", "old.wasm");
    let job = site.start(1, 1, &["optimizers.default = { plugin = 'old.wasm', params.lr = 0.5 }"]);
    let trainer = job.trainer(0);
    let table = scalars(&trainer);
    table.push(&[1], &[3.0]).unwrap();
    trainer.step().unwrap();
    assert_eq!(table.pull(&[1]).unwrap(), [-1.5]);
}

#[test]
fn a_policy_and_a_handler_built_for_1_0_0_run() {
    let site = site_with("placement-1.0.0.wasm", "policy.wasm");
    site.copy("tests/fixtures/released/handler-1.0.0.wasm", "handler.wasm");
    let app = site.app(&format!(
        "cluster.nodes = [{{ name = 'a' }}, {{ name = 'b' }}]
        placements.default.plugin = 'policy.wasm'
        handlers.h = {{ plugin = 'handler.wasm', params.failures = 1 }}
        groups.g = {{ {GATED}, instances = 2 }}"
    ));
    assert_eq!(["g/0", "g/1"].map(|it| app.when_in(it, "running")["node"].clone()), ["a", "b"]);
    app.end("g/0", 1);
    app.wait().exits(1, "handler `h` aborted it");
}
