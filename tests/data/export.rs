//! Reading a checkpoint that is larger than the reader's memory.

use std::collections::HashMap;
use std::fs;
use std::process::{Command, Stdio};

use safetensors::SafeTensors;

use crate::data::tables::{options, zeros};
use crate::harness::{Outcome, SATEEN, SGD, Site};

/// Runs a command whose heap cannot grow beyond 96 MiB.
fn capped(site: &Site, line: &str) -> Outcome {
    let mut command = Command::new("sh");
    command.arg("-c").arg(format!("ulimit -d {} && exec \"$0\" {line}", 96 << 10)).arg(SATEEN);
    command.current_dir(site.path("")).stdout(Stdio::piped()).stderr(Stdio::piped());
    Outcome::of(command.spawn().unwrap())
}

#[test]
fn a_model_is_exported_and_inspected_in_less_memory_than_it_takes() {
    const DIM: usize = 64;
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, "servers.shards = 2"]);
    let trainer = job.trainer(0);
    let row_of = |id: u64| [(id % 1000) as f32; DIM];
    let ids = Vec::from_iter((0..600_000).map(sateen_model::mix));
    let table = zeros(&trainer, "t", DIM, options());
    for ids in ids.chunks(50_000) {
        table.warm_start(ids, &Vec::from_iter(ids.iter().flat_map(|&id| row_of(id)))).unwrap();
    }
    zeros(&trainer, "empty", 3, options());
    let dense = Vec::from_iter((0..30_000).map(|it| it as f32));
    trainer.dense("u", &[100, 300], &dense, "default").unwrap();
    job.complete();

    capped(&site, "checkpoint inspect checkpoints").succeeds();
    capped(&site, "checkpoint export checkpoints model").succeeds();
    let bytes = fs::read(site.path("model")).unwrap();
    let model = SafeTensors::deserialize(&bytes).unwrap();
    let mut sorted = ids;
    sorted.sort_by_key(|&id| id as i64);
    let weights = Vec::from_iter(sorted.iter().flat_map(|&id| row_of(id)));
    assert!(model.tensor("t.ids").unwrap().data() == bytemuck::cast_slice::<_, u8>(&sorted));
    assert!(model.tensor("t.weight").unwrap().data() == bytemuck::cast_slice::<_, u8>(&weights));
    assert!(model.tensor("u").unwrap().data() == bytemuck::cast_slice::<_, u8>(&dense));
    assert_eq!(model.tensor("empty.weight").unwrap().shape(), [0, 3]);
    let about = HashMap::from([("step".to_owned(), "0".to_owned())]);
    assert!(safetensors::serialize(model.tensors(), Some(about)).unwrap() == bytes);

    site.sateen("checkpoint export checkpoints nowhere/model").exits(1, "nowhere/model");
}
