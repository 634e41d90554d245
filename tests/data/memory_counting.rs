//! Whatever shape a model has, its pushes are refused before a server outgrows `servers.memory`.

use std::fs;

use sateen_client::{Error, Init, Job, Table};
use serde_json::json;

use crate::data::checkpoints::ADAM;
use crate::data::memory::fill;
use crate::data::parameters::MODES;
use crate::data::protocol::shard_map;
use crate::data::tables::{count, options, zeros};
use crate::harness::{Outcome, REPLICATED, Running, SGD, Site, assert_contains, eventually};

const MIB: u64 = 1 << 20;
/// Half of it is the limit.
const SMALL: &str = "servers.memory = '192MiB'";

/// The most bytes that a server's process has ever had, apart from the files that it has now.
fn peak(job: &Running<'_>, server: usize) -> u64 {
    let pid = job.pid(&format!("servers/{server}"));
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = |name| {
        let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        value.trim().trim_end_matches(" kB").parse::<u64>().unwrap()
    };
    (kib("VmHWM:") - kib("RssFile:")) * 1024
}

/// Saves the model, and checks that no server has come near its `memory` or been killed.
#[track_caller]
fn saves_within(site: &Site, job: &Running<'_>, memory: u64) {
    site.sateen("checkpoint save job saved").succeeds();
    let (used, limits) = (job.shards("used_bytes"), job.shards("limit_bytes"));
    assert_eq!(job.column("servers", "restarts"), json!(vec![0; used.len()]));
    for (server, (used, limit)) in used.into_iter().zip(limits).enumerate() {
        let (peak, [used, limit]) = (peak(job, server) / MIB, [used, limit].map(|it| it / MIB));
        println!("servers/{server} counts {used} of {limit} MiB, and had {peak} MiB at most");
        assert!(used <= limit && peak < memory * 7 / 8, "{used} of {limit} MiB, and {peak}");
    }
}

/// Adds `batch` rows to each table in each step, until a push is refused. Returns the steps.
fn fill_all(trainer: &Job, tables: &[Table], batch: u64) -> u64 {
    let is_refused = |step: &u64| {
        let ids = Vec::from_iter(step * batch..(step + 1) * batch);
        tables.iter().for_each(|it| it.push(&ids, &vec![1.0; ids.len() * it.dim()]).unwrap());
        match trainer.step() {
            Err(Error::Full(_)) => true,
            outcome => outcome.map(|()| false).unwrap(),
        }
    };
    let steps = (0..).find(is_refused).unwrap();
    trainer.step().unwrap();
    steps
}

#[test]
fn the_bookkeeping_of_many_dense_tensors_is_counted_on_both_replicas() {
    let site = Site::new();
    let job = site.start(2, 1, &[REPLICATED, "servers.memory = '512MiB'"]);
    let trainer = job.trainer(0);
    for number in 0..2000 {
        trainer.dense(&format!("layer{number}"), &[64], &[0.0; 64], "default").unwrap();
    }
    let used =
        eventually("the report", || job.shards("used_bytes").pop().filter(|&it| it > 3 * MIB));
    println!("{used} bytes are counted, and {} resident", peak(&job, 1));
    assert!(peak(&job, 1) < used + 24 * MIB && used < 8 * MIB);
    assert!(fill_all(&trainer, &[zeros(&trainer, "t", 256, options())], 1000) > 100);
    saves_within(&site, &job, 512);
}

#[test]
fn many_tables_that_all_grow_in_the_same_step_are_refused_in_time() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(1, 1, &[ADAM, SMALL, mode]);
        let trainer = job.trainer(0);
        let table = |number| zeros(&trainer, &format!("t{number}"), 64, options());
        assert!(fill_all(&trainer, &Vec::from_iter((0..26).map(table)), 128) > 10);
        saves_within(&site, &job, 192);
    }
}

#[test]
fn narrow_rows_that_are_evicted_and_admitted_are_refused_in_time() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, SMALL, "checkpoint.increments = 3"]);
    let trainer = job.trainer(0);
    let tables = [
        zeros(&trainer, "capped", 1, options().max_rows(400_000)),
        zeros(&trainer, "aged", 1, options().evict_after(1000)),
        zeros(&trainer, "unseen", 1, options().admit_after(2)),
    ];
    site.sateen("checkpoint save job checkpoints").succeeds();
    assert!(fill_all(&trainer, &tables, 20_000) > 10);
    saves_within(&site, &job, 192);
}

#[test]
fn a_parameter_whose_bookkeeping_in_many_shards_does_not_fit_is_refused() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, SMALL, "servers.shards = 1024"]);
    let trainer = job.trainer(0);
    let open = |number| trainer.table(&format!("t{number}"), 4, "default", Init::Zeros);
    let refusal = (0..4096).find_map(|number| open(number).err());
    let Some(Error::Full(why)) = refusal else { panic!("{refusal:?}") };
    assert_contains(why, "does not fit in the server's 96 MiB");
    assert_eq!(open(0).unwrap().pull(&[1]).unwrap(), [0.0; 4]);
    saves_within(&site, &job, 192);
}

/// Each owner has room for its own rows, but they all have their backups on the same server.
#[test]
fn an_owner_refuses_what_its_backup_has_no_room_for() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(3, 1, &[SGD, SMALL, REPLICATED, mode]);
        let (trainer, map) = (job.trainer(0), shard_map(&job));
        let (table, backup) = (zeros(&trainer, "t", 1024, options()), map.holders()[0].copies[1]);
        let copies = |id| &map.holders()[map.sharding().of_row(id).0 as usize].copies;
        let ids = Vec::from_iter((0..).filter(|&id| copies(id)[1] == backup).take(60_000));
        let rows = fill(&trainer, &table, &ids, 200);
        assert!((18_000..96 * 256).contains(&rows), "{rows}");
        trainer.step().unwrap();
        saves_within(&site, &job, 192);

        site.sateen("scale job servers=5").succeeds();
        eventually("room", || count(&trainer, &table, &ids[rows..][..200]).ok());
    }
}

/// Each step replaces all values, so a save would need a second copy of the model if none waited.
#[test]
fn a_full_server_is_saved_while_training_goes_on() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(1, 1, &[SGD, SMALL, mode, "servers.shards = 256"]);
        let trainer = job.trainer(0);
        let table = zeros(&trainer, "t", 1024, options());
        let ids = Vec::from_iter(0..30_000);
        let rows = fill(&trainer, &table, &ids, 200);
        trainer.step().unwrap();
        let mut batches = ids[..rows].chunks(1000).cycle();
        for _ in 0..2 {
            let mut save = site.spawn("checkpoint save job saved");
            while save.try_wait().unwrap().is_none() {
                count(&trainer, &table, batches.next().unwrap()).unwrap();
            }
            Outcome::of(save).succeeds();
        }
        assert_eq!(site.json("checkpoint inspect saved")["parameters"]["t"]["shape"][0], rows);
        saves_within(&site, &job, 192);
    }
}

#[test]
fn a_server_that_hands_shards_over_has_their_memory_free_again() {
    let site = Site::new();
    let job =
        site.start(1, 1, &[SGD, "servers.memory = '256MiB'", "servers.reserved_memory = '64MiB'"]);
    let (trainer, values) = (job.trainer(0), vec![1.0; 1 << 20]);
    for number in 0..32 {
        trainer.dense(&format!("layer{number}"), &[1 << 20], &values, "default").unwrap();
    }
    eventually("the report", || (job.shards("used_bytes")[0] >= 128 * MIB).then_some(()));
    site.sateen("scale job servers=4").succeeds();
    eventually("free memory", || (job.shards("used_bytes")[0] < 48 * MIB).then_some(()));
}

/// Adam's results are three times a push, and all eight trainers' have the same place in the log.
#[test]
fn a_steps_results_are_counted_once_however_many_trainers_push() {
    let site = Site::new();
    let job = site.start(2, 8, &[ADAM, REPLICATED, "servers.memory = '384MiB'"]);
    let values = vec![1.0; 3 << 20];
    job.train(|trainer| {
        let dense = trainer.dense("layer", &[3 << 20], &values, "default").unwrap();
        (0..3).for_each(|_| dense.push(&values).and_then(|()| trainer.step()).unwrap());
    });
    saves_within(&site, &job, 384);
}
