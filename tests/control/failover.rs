//! A server dies: with a replica, with only a checkpoint, and with neither.

use sateen_client::Init;
use serde_json::json;

use crate::data::checkpoints::{
    ADAM, count_until, digest_after, entries, flip_a_bit, saved_scalars, train_until,
};
use crate::data::parameters::scalars;
use crate::data::protocol::shard_map;
use crate::harness::process::Paused;
use crate::harness::{
    GATED, IDLE, Outcome, PATIENT, REPLICATED, SGD, Site, assert_contains, eventually, process,
    until,
};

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
fn the_job_of_init_goes_back_to_its_start_and_ends_with_the_model_of_an_undisturbed_run() {
    let [calm, site] = [Site::new(), Site::new()];
    for site in [&calm, &site] {
        site.sateen("init").succeeds();
        site.sateen("run job.toml --detach").succeeds();
    }
    let status = eventually("training", || {
        Some(site.json("status clicks")).filter(|it| it["step"].as_u64() > Some(20))
    });
    let server = status["groups"]["servers"]["instances"][1]["pid"].as_u64().unwrap();
    process::signal(server as u32, process::Signal::KILL);
    [&calm, &site].iter().for_each(|site| _ = site.sateen("wait clicks").succeeds());
    assert_contains(site.sateen("events clicks").succeeds(), "the job goes back to its start");
    assert_eq!(site.digest("checkpoints"), calm.digest("checkpoints"));
}

#[test]
fn a_group_that_has_stored_rows_runs_again_when_the_job_goes_back_to_its_start() {
    let site = Site::new();
    let app = site.app(&format!(
        "{SGD}
        groups.fetch = {{ command = ['true'] }}
        groups.load = {{ {GATED}, after.fetch = 'completed' }}
        groups.workers = {{ {GATED}, trainer = true, after.load = 'completed' }}"
    ));
    for round in 0..2 {
        app.when("load/0", |it| it["state"] == "running" && it["restarts"] == round);
        scalars(&app.connect("load/0")).warm_start(&[1], &[5.0]).unwrap();
        app.end("load/0", 0);
        app.when_in("workers/0", "running");
        assert_eq!(scalars(&app.connect("workers/0")).pull(&[1]).unwrap(), [5.0]);
        if round == 0 {
            app.kill("servers/0");
        }
    }
    assert_eq!(
        json!([app.rewound(1)["checkpoint"], app.instance("fetch/0")["restarts"]]),
        json!([null, 0])
    );
}

#[test]
fn the_job_goes_back_to_the_newest_good_checkpoint_and_says_which_it_passed_over() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    for step in 1..=4 {
        count_until(&job.trainer(0), step);
        site.sateen("checkpoint save job checkpoints").succeeds();
    }
    flip_a_bit(&site.path("checkpoints/000004-step-4/shard-0007"));
    flip_a_bit(&site.path("checkpoints/000003-step-3/manifest"));
    job.kill("servers/0");
    let event = job.rewound(1);
    assert_eq!(json!([event["step"], event["steps_lost"]]), json!([2, 2]));
    assert_contains(
        &event["passed_over"][0],
        "000004-step-4/shard-0007: the checkpoint is damaged",
    );
    assert_contains(site.sateen("events job").succeeds(), "000003-step-3/manifest");
    count_until(&job.trainer(0), 6);
    job.complete();
    assert_eq!(saved_scalars(&site, "checkpoints"), [6.0; 100]);
}

#[test]
fn a_resumed_job_goes_back_past_its_damaged_start_but_never_to_a_stranger() {
    let site = Site::new();
    for (flags, last) in [("", 2), ("", 7), ("--resume checkpoints/000001-step-2", 3)] {
        let job = site.start_with(flags, 1, 1, &[SGD]);
        count_until(&job.trainer(0), last);
        job.complete();
    }
    let job = site.start_with("--resume checkpoints", 1, 1, &[SGD]);
    job.recovered();
    flip_a_bit(&site.path("checkpoints/000003-step-3/shard-0007"));
    job.kill("servers/0");
    assert_contains(&job.rewound(1)["checkpoint"], "000001-step-2");

    flip_a_bit(&site.path("checkpoints/000001-step-2/shard-0007"));
    job.kill("servers/0");
    job.wait().exits(1, "no checkpoint can be read");
}

#[test]
fn a_server_that_dies_in_the_last_save_takes_a_completed_job_back() {
    let site = Site::new();
    let job =
        site.start(2, 1, &[SGD, PATIENT, &format!("groups.db = {{ {IDLE}, service = true }}")]);
    count_until(&job.trainer(0), 3);
    site.sateen("log-level job master debug").succeeds();
    let map = shard_map(&job);
    let has_roster = map.addresses().keys().next() == Some(&map.owner(map.sharding().roster()));
    let victim = format!("servers/{}", u32::from(has_roster));
    let _paused = Paused::new(job.pid(&victim));
    job.exit(0, 0);
    job.logged("master", "saving a checkpoint to");
    job.kill(&victim);
    job.rewound(1);
    job.when_in("db/0", "running");
    count_until(&job.trainer(0), 3);
    job.complete();
    assert_eq!(saved_scalars(&site, "checkpoints"), [3.0; 100]);
}
