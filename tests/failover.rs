//! A server dies: with a replica, with only a checkpoint, and with neither.

use sateen_client::Init;
use serde_json::json;

use crate::checkpoints::{ADAM, digest_after, entries, train_until};
use crate::harness::process::Paused;
use crate::harness::{
    GATED, Outcome, PATIENT, REPLICATED, SGD, Site, assert_contains, eventually, process, until,
};
use crate::parameters::scalars;
use crate::protocol::shard_map;

#[test]
fn an_update_is_acknowledged_only_when_the_backup_has_it() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, REPLICATED, "training.mode = 'async'", "servers.shards = 2"]);
    let trainer = job.trainer(0);
    let table = scalars(&trainer);
    let map = shard_map(&job);
    let backup = map.holders()[map.sharding().of_row(1).0 as usize].copies[1];
    let victim =
        format!("servers/{}", map.addresses().keys().position(|&it| it == backup).unwrap());
    let _paused = Paused::new(job.pid(&victim));
    // The pull waits for the push to be acknowledged.
    table.push(&[1], &[-1.0]).unwrap();
    assert_eq!(table.pull(&[1]).unwrap(), [1.0]);
    assert!(!shard_map(&job).addresses().contains_key(&backup));
    job.when(&victim, |it| it["exit"] == "was killed, since it did not answer");
}

#[test]
fn status_shows_the_job_short_of_copies_until_they_are_made_again() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, REPLICATED, PATIENT]);
    let trainer = job.trainer(0);
    let table = scalars(&trainer);
    table.push(&[1, 2, 3], &[-1.0; 3]).and(trainer.step()).unwrap();

    let survivor = Paused::new(job.pid("servers/1"));
    job.kill("servers/0");
    assert_contains(
        site.sateen("status job").succeeds(),
        "recovering: 64 of 64 shards are short of copies",
    );
    // It waits for the recovery.
    let scale = site.spawn("scale job servers=2");
    drop(survivor);
    Outcome::of(scale).succeeds();
    assert_eq!(job.status()["shards"]["short_of_copies"], 0);
    assert_eq!((job.shards("owned"), job.events("copies-restored").len()), (vec![32; 2], 1));

    job.kill("servers/1");
    assert_eq!(table.pull(&[1, 2, 3]).unwrap(), [1.0; 3]);
}

#[test]
fn the_copies_of_a_shard_are_on_different_nodes() {
    let site = Site::new();
    let nodes = "cluster.nodes = [{ name = 'a' }, { name = 'b' }]";
    let job = site.start(4, 1, &[ADAM, REPLICATED, PATIENT, nodes]);
    let trainer = job.trainer(0);
    train_until(&trainer, 3);
    site.sateen("checkpoint save job before").succeeds();
    let servers = job.status()["groups"]["servers"]["instances"].as_array().unwrap().clone();
    let on_a = Vec::from_iter(servers.iter().filter(|it| it["node"] == "a"));
    assert_eq!(on_a.len(), 2);
    job.without_master(|| {
        on_a.iter().for_each(|it| {
            process::signal(it["pid"].as_u64().unwrap() as u32, process::Signal::KILL)
        })
    });
    job.complete();
    assert!(job.events("job-rewound").is_empty());
    assert_eq!(site.digest("checkpoints"), site.digest("before"));
}

#[test]
fn a_save_outlasts_the_death_of_a_server_that_is_writing() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, REPLICATED, PATIENT]);
    let trainer = job.trainer(0);
    let (table, ids) =
        (trainer.table("big", 32, "default", Init::Zeros).unwrap(), Vec::from_iter(0..200_000));
    table.push(&ids, &vec![1.0; ids.len() * 32]).and(trainer.step()).unwrap();
    site.sateen("checkpoint save job calm").succeeds();

    let (victim, rough) = (job.pid("servers/0"), site.path("rough"));
    let files = || {
        entries(&rough).first().map_or(0, |it| {
            entries(it).iter().filter(|it| it.to_string_lossy().contains("/shard-")).count()
        })
    };
    let save = eventually("a save to be caught half done", || {
        let _ = std::fs::remove_dir_all(&rough);
        let save = site.spawn("checkpoint save job rough");
        until("the save to begin", || files() > 0);
        let paused = Paused::new(victim);
        // The other server writes 32.
        if files() < 32 {
            process::signal(victim, process::Signal::KILL);
            return Some(save);
        }
        drop(paused);
        Outcome::of(save).succeeds();
        None
    });
    Outcome::of(save).succeeds();
    assert_eq!(
        (site.digest("rough"), entries(&site.path("rough")).len()),
        (site.digest("calm"), 1)
    );
}

#[test]
fn without_a_replica_the_job_goes_back_to_its_checkpoint_and_says_how_far() {
    let site = Site::new();
    let job = site.start(2, 3, &[ADAM]);
    job.train(|trainer| train_until(trainer, 4));
    site.sateen("checkpoint save job saved").succeeds();
    job.train(|trainer| train_until(trainer, 11));
    job.exit(2, 0);
    job.when_in("workers/2", "completed");

    job.kill("servers/1");
    job.replace_master();
    job.recovered();
    (0..3).for_each(|id| _ = job.when(&format!("workers/{id}"), |it| it["restarts"] == 1));
    let event = job.events("job-rewound").remove(0);
    assert_eq!(json!([event["step"], event["steps_lost"], job.step()]), json!([4, 7, 4]));
    assert_contains(site.sateen("events job").succeeds(), "at least 7 steps are lost");
    assert_eq!(job.train(|trainer| trainer.current_step().unwrap()), [4; 3]);
    job.train(|trainer| train_until(trainer, 12));
    job.complete();
    assert_eq!(site.digest("checkpoints"), digest_after(&site, "", 2, 12));
}

#[test]
fn a_save_fails_if_the_job_goes_back_meanwhile() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, PATIENT]);
    site.sateen("checkpoint save job early").succeeds();
    site.sateen("log-level job master debug").succeeds();
    let _paused = Paused::new(job.pid("servers/1"));
    let save = site.spawn("checkpoint save job late");
    job.logged("master", "saving a checkpoint to");
    job.kill("servers/1");
    Outcome::of(save).exits(1, "the job has gone back to a checkpoint");
}

#[test]
fn what_waited_for_training_to_complete_waits_again_after_a_rewind() {
    let site = Site::new();
    let export = format!("groups.export = {{ {GATED}, after.workers = 'completed' }}");
    let job = site.start(1, 1, &[SGD, &export]);
    site.sateen("checkpoint save job saved").succeeds();
    job.exit(0, 0);
    job.when_in("export/0", "running");
    job.kill("servers/0");
    job.when_in("workers/0", "running");
    assert_eq!(job.instance("export/0")["pending"]["reason"], "waits for `workers` to complete");
}

#[test]
fn a_job_does_not_go_back_to_one_checkpoint_for_ever() {
    let site = Site::new();
    digest_after(&site, "", 1, 2);
    let job = site.start_with("--resume checkpoints", 1, 3, &[ADAM]);
    for _ in 0..4 {
        job.recovered();
        job.kill("servers/0");
    }
    job.wait().exits(1, "step-2 3 times already");
}

#[test]
fn with_neither_a_replica_nor_a_checkpoint_the_job_fails_and_says_so() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let table = scalars(&job.reader());
    job.kill("servers/1");
    job.wait().exits(1, "only copy of its shards, and there is no checkpoint to go back to");
    assert!(table.pull(&Vec::from_iter(0..100)).is_err());
}
