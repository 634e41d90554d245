//! Saving, resuming, inspecting and exporting.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use sateen_client::{Init, Job};

use crate::data::parameters::scalars;
use crate::harness::process::{self, Signal};
use crate::harness::{Outcome, SGD, Site, assert_contains, eventually};

pub(crate) const ADAM: &str = r#"optimizers.default = { plugin = "adam", params = { lr = 0.1 } }"#;

/// Trains on to step `last`. The gradients depend on the weights, so any error spreads.
pub(crate) fn train_until(trainer: &Job, last: u64) {
    const LEN: usize = 17_001;
    let table = trainer.table("users", 5, "default", Init::Normal { std: 0.5 }).unwrap();
    let tensor = trainer.dense("layer", &[3, LEN / 3], &[0.25; LEN], "default").unwrap();
    for step in trainer.current_step().unwrap()..last {
        let mut random = fastrand::Rng::with_seed(step * 100 + u64::from(trainer.instance()));
        let ids: Vec<u64> = (0..40).map(|_| random.u64(..150).wrapping_sub(75)).collect();
        let mut noisy =
            |weights: Vec<f32>| Vec::from_iter(weights.iter().map(|w| w - random.f32()));
        table.push(&ids, &noisy(table.pull(&ids).unwrap())).unwrap();
        // So that its update count differs from the step.
        if step % 3 != 1 {
            tensor.push(&noisy(tensor.pull().unwrap())).unwrap();
        }
        trainer.step().unwrap();
    }
}

/// Runs a job of three trainers to its end, and returns its digest.
pub(crate) fn digest_after(site: &Site, flags: &str, servers: u32, last: u64) -> String {
    let job = site.start_with(flags, servers, 3, &[ADAM]);
    job.train(|trainer| train_until(trainer, last));
    job.complete();
    assert_eq!(site.json("checkpoint inspect checkpoints")["step"], last);
    site.digest("checkpoints")
}

pub(crate) fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    BTreeSet::from_iter(entries.map(|entry| entry.path())).into_iter().collect()
}

/// The names of the checkpoints in the folder `checkpoints`.
pub(crate) fn names(site: &Site) -> Vec<String> {
    let name = |path: PathBuf| path.file_name().unwrap().to_str().unwrap().to_owned();
    entries(&site.path("checkpoints")).into_iter().map(name).collect()
}

/// Flips one bit in the middle of a file, in place, so that its hard links have the damage too.
pub(crate) fn flip_a_bit(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(file, bytes).unwrap();
}

/// Trains on to step `last`, so that rows 0 to 99 of `scalars` hold the step under [`SGD`].
pub(crate) fn count_until(trainer: &Job, last: u64) {
    let (table, ids) = (scalars(trainer), Vec::from_iter(0..100));
    for _ in trainer.current_step().unwrap()..last {
        table.push(&ids, &[-1.0; 100]).and_then(|()| trainer.step()).unwrap();
    }
}

/// The weights of `scalars` in a checkpoint.
#[track_caller]
pub(crate) fn saved_scalars(site: &Site, checkpoint: &str) -> Vec<f32> {
    site.sateen(&format!("checkpoint export {checkpoint} model")).succeeds();
    tensor(&fs::read(site.path("model")).unwrap(), "scalars.weight").2
}

#[test]
fn a_sync_job_ends_with_the_same_digest_on_any_servers_and_shards() {
    let site = Site::new();
    let on_one = digest_after(&site, "", 1, 12);
    assert_eq!(digest_after(&site, "", 2, 12), on_one);
    assert_eq!(digest_after(&site, "", 5, 12), on_one);
    assert_eq!(digest_after(&site, "--set servers.shards=7", 3, 12), on_one);
    assert_ne!(digest_after(&site, "", 1, 11), on_one);
}

#[test]
fn a_job_saved_on_three_servers_goes_on_with_the_same_bits_on_two() {
    let site = Site::new();
    let unbroken = digest_after(&site, "", 3, 12);
    let halfway = digest_after(&site, "", 3, 5);
    assert_eq!(digest_after(&site, "--resume checkpoints", 2, 5), halfway);
    assert_eq!(digest_after(&site, "--resume checkpoints", 2, 12), unbroken);
}

#[test]
fn the_digest_depends_on_neither_the_threads_nor_the_transport() {
    let site = Site::new();
    let digests = [(1, 1, "tcp"), (1, 8, "auto"), (2, 8, "tcp"), (5, 1, "auto")];
    let digests = digests.map(|(servers, threads, transport)| {
        let flags = format!("--set servers.threads={threads} --set servers.transport={transport}");
        digest_after(&site, &flags, servers, 12)
    });
    assert!(digests.iter().all(|digest| *digest == digests[0]), "{digests:?}");
}

#[test]
fn a_checkpoint_on_request_holds_exactly_one_step_of_a_job_that_trains_on() {
    let site = Site::new();
    let job = site.start(3, 2, &[SGD]);
    let ids = Vec::from_iter(0..500);
    let saved = std::thread::scope(|scope| {
        let save = || site.sateen("checkpoint save job saved").succeeds().trim().to_owned();
        let saver = scope.spawn(move || [(); 4].map(|()| save()));
        job.train(|trainer| {
            let table = scalars(trainer);
            while !saver.is_finished() {
                table.push(&ids, &[-1.0; 500]).unwrap();
                trainer.step().unwrap();
            }
            trainer.finish().unwrap();
        });
        saver.join().unwrap()
    });
    let mut steps = Vec::new();
    for path in saved {
        let step = site.json(&format!("checkpoint inspect {path}"))["step"].as_u64().unwrap();
        site.sateen(&format!("checkpoint export {path} model")).succeeds();
        let bytes = fs::read(site.path("model")).unwrap();
        if step > 0 {
            assert_eq!(tensor::<f32>(&bytes, "scalars.weight").2, [step as f32; 500]);
        }
        steps.push(step);
    }
    assert!(steps.is_sorted() && steps[3] > 0, "{steps:?}");
}

#[test]
fn a_save_that_cannot_be_written_fails_and_the_job_goes_on() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    site.sateen("checkpoint save job job.toml/inside").exits(1, "job.toml/inside");
    job.trainer(0).step().unwrap();
    job.complete();
    site.sateen("checkpoint save job late").exits(1, "is not running; its last checkpoint is");
}

#[test]
fn a_job_killed_while_saving_leaves_its_previous_checkpoint() {
    let site = Site::new();
    let job = site.start(2, 1, &[ADAM, "servers.shards = 512"]);
    let (trainer, master) = (job.trainer(0), job.master_pid());
    let servers = [job.pid("servers/0"), job.pid("servers/1")];
    train_until(&trainer, 1);
    site.sateen("checkpoint save job saved").succeeds();
    let is_half_written = || {
        let partial = |path: &PathBuf| path.to_string_lossy().contains("/.partial-");
        entries(&site.path("saved")).iter().any(|path| partial(path) && entries(path).len() > 2)
    };

    // A save that ends before the pause takes hold just becomes the previous checkpoint.
    let (previous, save) = eventually("a save to be caught half done", || {
        let previous = site.digest("saved");
        train_until(&trainer, trainer.current_step().unwrap() + 1);
        let mut save = site.spawn("checkpoint save job saved");
        while !is_half_written() && save.try_wait().unwrap().is_none() {}
        process::pause(master);
        if is_half_written() {
            return Some((previous, save));
        }
        process::signal(master, Signal::CONT);
        Outcome::of(save).succeeds();
        None
    });
    [process::parent(master), master]
        .into_iter()
        .chain(servers)
        .for_each(|pid| process::signal(pid, Signal::KILL));
    assert_eq!(Outcome::of(save).code, Some(1));
    site.sateen("stop job --force").succeeds();

    assert!(is_half_written());
    assert_eq!(site.digest("saved"), previous);
    let _resumed = site.start_with("--resume saved", 1, 1, &[ADAM]);
    site.sateen("checkpoint save job saved").succeeds();
    assert_eq!((site.digest("saved"), is_half_written()), (previous, false));
}

#[test]
fn a_truncated_altered_or_missing_file_is_refused_by_name() {
    let site = Site::new();
    digest_after(&site, "--set servers.shards=2", 1, 2);
    let checkpoint = entries(&site.path("checkpoints")).remove(0);
    for name in ["manifest", "shard-0001"] {
        let (path, shown) = (checkpoint.join(name), format!("000001-step-2/{name}: "));
        let intact = fs::read(&path).unwrap();
        let flipped = |at: usize| [&intact[..at], &[intact[at] ^ 1], &intact[at + 1..]].concat();
        let cut = [0, intact.len() / 2, intact.len() - 1].map(|len| intact[..len].to_vec());
        let altered = [0, 18, 40, 48, 55, intact.len() / 2, intact.len() - 1].map(flipped);
        for damaged in cut.into_iter().chain(altered).chain([[&intact[..], b"\n"].concat()]) {
            fs::write(&path, damaged).unwrap();
            site.sateen("checkpoint inspect checkpoints").exits(2, &shown);
            site.sateen("checkpoint export checkpoints model").exits(2, &shown);
        }
        site.sateen("run job.toml --resume checkpoints").exits(2, &shown);
        fs::remove_file(&path).unwrap();
        site.sateen("checkpoint inspect checkpoints").exits(2, &shown);
        fs::write(&path, intact).unwrap();
    }
    assert!(!site.path("model").exists());
    site.write("checkpoints/9-step-9", "a stray file");
    site.sateen("checkpoint export checkpoints checkpoints/000001-step-2/manifest")
        .exits(1, "may replace");
    site.sateen("checkpoint inspect checkpoints").succeeds();
    site.sateen("checkpoint inspect home").exits(2, "there is no complete checkpoint");
}

pub(crate) fn tensor<T: bytemuck::Pod>(file: &[u8], name: &str) -> (Dtype, Vec<usize>, Vec<T>) {
    let view = SafeTensors::deserialize(file).unwrap().tensor(name).unwrap();
    (view.dtype(), view.shape().to_vec(), bytemuck::pod_collect_to_vec(view.data()))
}

#[test]
fn an_export_holds_tensors_and_tables_by_ascending_id() {
    let site = Site::new();
    let job = site.start(3, 1, &[SGD]);
    let trainer = job.trainer(0);
    let ramp = Vec::from_iter((0..40_000).map(|value| value as f32));
    trainer.dense("layer", &[200, 200], &ramp, "default").unwrap();
    let table = trainer.table("users", 2, "default", Init::Zeros).unwrap();
    table.push(&[9, -5i64 as u64, 2], &[-1.0, -2.0, -3.0, -4.0, -5.0, -6.0]).unwrap();
    trainer.step().unwrap();
    job.complete();

    site.sateen("checkpoint export checkpoints model.safetensors").succeeds();
    let file = fs::read(site.path("model.safetensors")).unwrap();
    assert_eq!(tensor(&file, "layer"), (Dtype::F32, vec![200, 200], ramp));
    assert_eq!(tensor(&file, "users.ids"), (Dtype::I64, vec![3], vec![-5i64, 2, 9]));
    let weights = vec![3f32, 4.0, 5.0, 6.0, 1.0, 2.0];
    assert_eq!(tensor(&file, "users.weight"), (Dtype::F32, vec![3, 2], weights));
}

#[test]
fn a_resume_keeps_the_slots_that_still_fit_and_says_which_start_fresh() {
    let site = Site::new();
    digest_after(&site, "", 1, 1);
    let resume = |change: &str| {
        let flags = format!("--resume checkpoints/000001-step-1 --set optimizers.default.{change}");
        let run = site.sateen(&format!("run job.toml --detach {flags}"));
        let saved = site.sateen("checkpoint save job resumed").succeeds();
        site.sateen("stop job --force").succeeds();
        (run.err, site.json(&format!("checkpoint inspect {saved}")))
    };
    let (_, kept) = resume("params.lr=0.5");
    assert_eq!(kept["digest"], site.digest("checkpoints"));
    assert_eq!(kept["parameters"]["users"]["updates"], 1);
    let (told, fresh) = resume("plugin=adagrad");
    assert_contains(told, "slot `sum` of table `users` starts fresh");
    assert_eq!(fresh["parameters"]["users"]["updates"], 0);
}

#[test]
fn a_stopped_async_job_resumes_each_trainer_at_its_own_step() {
    let (site, settings) = (Site::new(), [SGD, r#"training.mode = "async""#]);
    let job = site.start(2, 2, &settings);
    let fast = job.trainer(0);
    for _ in 0..3 {
        scalars(&fast).push(&[1], &[-1.0]).and_then(|()| fast.step()).unwrap();
    }
    site.sateen("stop job").succeeds();
    let job = site.start_with("--resume checkpoints", 1, 2, &settings);
    assert_eq!(job.train(|trainer| trainer.current_step().unwrap()), [3, 0]);
    assert_eq!(scalars(&job.reader()).pull(&[1]).unwrap(), [3.0]);
}
