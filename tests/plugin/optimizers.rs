//! The bundled optimizers' arithmetic, and what the sandbox does with a bad plugin.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use sateen_client::Init;
use sateen_model::{
    Kind, Layout, Parameter, Part, PushId, Setting, ShardId, Sharding, Stamp, Trainer, VersionId,
};
use sateen_sandbox::{Plugin, Sandbox};
use sateen_storage::{Budget, LoadedVersions, Push, Room, Schema, Shard, Worker};
use serde_json::{Value, from_value};

use crate::data::parameters::scalars;
use crate::harness::{SATEEN, Site, assert_contains, assert_near, in_repository};

pub(crate) const FAULTY: &str = "tests/fixtures/plugins/faulty-optimizer.wasm";

/// Each fault of the fixture's `update`, and how it is told.
const FAULTS: [(&str, &str); 12] = [
    ("loop", "ran past its time limit"),
    ("allocate", "asked for more than its memory limit"),
    ("trap", "trapped after logging \"giving up\""),
    ("nan", "returned NaN in the weights"),
    ("short", "returned a wrong length for the weights"),
    ("long", "returned a wrong length for slot `count`"),
    ("recurse", "trapped: call stack exhausted"),
    ("infinite-slot", "returned infinity in slot `count`"),
    ("no-slots", "returned a wrong length: 1 columns, not 2"),
    ("no-commit", "returned without calling `commit`"),
    ("two-commits", "called `commit` twice"),
    ("trap-after-commit", "trapped after logging"),
];

pub(crate) fn faulty(site: &Site, fault: &str, at: u64) -> String {
    fs::copy(in_repository(FAULTY), site.path("mine.wasm")).unwrap();
    let keys = [
        "plugin = 'mine.wasm'",
        &format!("params.fault = {fault:?}"),
        &format!("params.at = {at}"),
    ];
    keys.map(|key| format!("optimizers.default.{key}")).join("\n")
}

/// tests/fixtures/torch_optim.py wrote the expected values.
#[test]
fn the_bundled_optimizers_agree_with_torch_optim() {
    let reference = fs::read(in_repository("tests/fixtures/torch_optim.json")).unwrap();
    let reference: Value = serde_json::from_slice(&reference).unwrap();
    let cases = reference["cases"].as_array().unwrap();
    let optimizer = |(number, case): (usize, &Value)| {
        let params = case["params"].as_object().unwrap().iter();
        let params = params.map(|(name, value)| format!("{name} = {value}")).collect::<Vec<_>>();
        let (plugin, params) = (&case["plugin"], params.join(", "));
        format!("optimizers.{number} = {{ plugin = {plugin}, params = {{ {params} }} }}\n")
    };
    let site = Site::new();
    let job = site.start(2, 1, &[&String::from_iter(cases.iter().enumerate().map(optimizer))]);
    let trainer = job.trainer(0);

    let initial: Vec<f32> = from_value(reference["initial"].clone()).unwrap();
    let steps: Vec<(Vec<u64>, Vec<f32>)> = from_value(reference["steps"].clone()).unwrap();
    for (number, case) in cases.iter().enumerate() {
        let (name, weights) = (number.to_string(), case["weights"].clone());
        let step = |pushed: Result<(), _>| pushed.and_then(|()| trainer.step()).unwrap();
        let trained = if case["sparse"] == true {
            let table = trainer.table(&name, 7, &name, Init::Zeros).unwrap();
            steps.iter().for_each(|(ids, gradients)| step(table.push(ids, gradients)));
            table.pull(&[0, 1, 2, 3, 4])
        } else {
            let tensor = trainer.dense(&name, &[initial.len()], &initial, &name).unwrap();
            steps.iter().for_each(|(_, gradients)| step(tensor.push(gradients)));
            tensor.pull()
        };
        assert_near(&trained.unwrap(), &from_value::<Vec<f32>>(weights).unwrap());
    }
}

#[test]
fn a_faulty_plugin_fails_the_job_by_name_and_crashes_no_server() {
    let modes = ["sync", "async"].into_iter().cycle();
    for ((fault, message), mode) in FAULTS[..6].iter().zip(modes) {
        let site = Site::new();
        let job =
            site.start(2, 1, &[&faulty(&site, fault, 2), &format!("training.mode = {mode:?}")]);
        let trainer = job.trainer(0);
        let table = scalars(&trainer);
        let step = || table.push(&[1], &[1.0]).and_then(|()| trainer.step());
        step().unwrap();
        let good = site.sateen("checkpoint save job checkpoints").succeeds();

        let message = format!("on table `scalars` in step 1: plugin `mine.wasm` {message}");
        assert_contains(step().unwrap_err(), &message);
        job.wait().exits(1, &message);
        let status = job.status();
        for server in status["groups"]["servers"]["instances"].as_array().unwrap() {
            assert_eq!(server["exit"], "exited with status 0");
        }
        assert_eq!(site.digest("checkpoints"), site.digest(&good));
        site.assert_no_process_is_left();
    }
}

/// A server answers nothing after a fault, so this looks into a shard directly.
#[test]
fn nothing_of_a_faulty_call_is_stored() {
    let plugin = Plugin::read("mine", &in_repository(FAULTY)).unwrap();
    let plugin = Sandbox::new(Path::new(SATEEN)).unwrap().load_optimizer(&plugin).unwrap();
    for (fault, message) in FAULTS {
        let table = (Kind::Table { dim: 1, init: Init::Zeros }, vec![0, 1]);
        for (kind, keys) in [table, (Kind::Dense { shape: vec![2] }, vec![0])] {
            let params = [("fault", Setting::Text(fault.into())), ("at", Setting::Integer(2))];
            let params = params.map(|(name, value)| (name.to_owned(), value));
            let optimizer = plugin.configure(&params.into()).unwrap();
            let parameter = Parameter::new("p", "default", kind).unwrap();
            let schema = Arc::new(Schema {
                parameter,
                versions_of: LoadedVersions::new(Layout::new(
                    VersionId(0),
                    optimizer.slots().to_vec(),
                    None,
                )),
                seed: 0,
            });
            let mut worker = Worker::default();
            worker.add(VersionId(0), Box::new(optimizer));
            let mut shard =
                Shard::new(ShardId(0), Sharding::new(1).unwrap(), &Budget::new(u64::MAX));
            shard.declare(&schema);
            let part = |values| Part { keys: &keys, values, ..Part::default() };
            shard.initialize(&schema, part(&[0.0; 2])).unwrap();
            let (parts, purpose) = ([part(&[1.0; 2])], Default::default());
            let mut apply = |sequence| {
                let id = PushId { trainer: Trainer::default(), sequence };
                let stamp = Stamp { id, settled: 0, step: 0 };
                let push = Push::new(schema.clone(), (stamp, &purpose), &parts, Room::default());
                shard.apply(&push, &mut worker)
            };
            apply(0).unwrap();
            let told = apply(1).unwrap_err();
            assert_contains(&told, &format!("plugin `mine` {message}"));
            if fault == "trap" {
                assert_contains(&told, "in faulty_optimizer::give_up");
            }
            let mut weights = [0.0; 2];
            shard.pull(&schema, &keys, &mut weights).unwrap();
            assert_eq!(weights, [-1.0; 2], "{fault}");
        }
    }
}

#[test]
fn a_plugin_that_cannot_work_is_refused_before_the_job_starts() {
    let site = Site::new();
    site.write("text.wasm", "hello");
    site.write("core.wasm", b"\0asm\x01\0\0\0");
    site.write("empty.wasm", b"\0asm\x0d\0\x01\0");
    site.write("cut.wasm", &fs::read(in_repository(FAULTY)).unwrap()[..5000]);
    let named = |plugin: &str| format!("optimizers.default.plugin = {plugin:?}");
    for (optimizer, message) in [
        (named("absent.wasm"), "plugin `absent.wasm` cannot be loaded"),
        (named("text.wasm"), "it is not a WebAssembly file"),
        (named("core.wasm"), "it is a core module, not a component"),
        (named("empty.wasm"), "must export `sateen:optimizer/optimizer@1.0.0`"),
        (named("cut.wasm"), "plugin `cut.wasm` cannot be loaded"),
        (faulty(&site, "configure-loop", 1), "plugin `mine.wasm` ran past its time limit"),
        (faulty(&site, "nan-slot-declared", 1), "gave slot `count` an initial value of NaN"),
        (faulty(&site, "twin-slots", 1), "declared two slots named `count`"),
    ] {
        site.write("job.toml", format!("name = 'j'\n{optimizer}\ngroups.g.command = ['true']"));
        assert_contains(site.sateen("run job.toml").exits(2, message), "job.toml:2: ");
    }
    assert!(site.home().jobs().is_empty());
}

#[test]
fn a_plugins_log_is_limited() {
    let site = Site::new();
    let job = site.start(1, 1, &[&faulty(&site, "chatter", 1)]);
    let trainer = job.trainer(0);
    scalars(&trainer).push(&[1], &[1.0]).unwrap();
    trainer.step().unwrap();
    job.complete();
    let log = site.sateen("logs job servers").succeeds();
    assert_eq!(log.matches("plugin `mine.wasm`: chatter").count(), 100);
    assert_contains(&log, "logs too much");
    assert!(log.lines().all(|line| line.len() < 1200));
}

#[test]
fn a_job_keeps_its_own_copy_of_a_plugin() {
    let site = Site::new();
    let job = site.start(1, 1, &[&faulty(&site, "none", 1)]);
    let digest = job.status()["optimizers"]["default"]["digest"].clone();
    let kept = fs::read(job.dir().plugin_file(digest.as_str().unwrap())).unwrap();
    assert!(kept == fs::read(site.path("mine.wasm")).unwrap());
}
