//! `sateen checkpoint`.

use std::path::{self, Path};

use sateen_checkpoint::{Checkpoint, ExportError, FORMAT, Manifest, SavedParameter};
use sateen_jobs::JobHandle;
use sateen_model::{Command, Error, Kind, Position};
use serde_json::{Map, Value, json};

use crate::arguments::CheckpointCommand;
use crate::output::{self, say, say_json, table};
use crate::{Result, on_this_thread};

pub(crate) fn dispatch(command: CheckpointCommand) -> Result {
    match command {
        CheckpointCommand::Save { job, dir } => {
            let save = Command::Save(path::absolute(dir)?);
            on_this_thread(async { say(JobHandle::named(&job).await?.command(&save).await?) })
        }
        CheckpointCommand::Inspect { dir, json } => inspect(&dir, json),
        CheckpointCommand::Export { dir, file, dtype } => {
            let checkpoint = Checkpoint::open(&dir).map_err(Error::bad_input)?;
            checkpoint.export(&file, dtype).map_err(|error| match error {
                ExportError::Read(error) => Error::bad_input(error),
                ExportError::Write(error) => Error::failed(error),
            })?;
            let (Manifest { position: Position { step, .. }, job, .. }, path) =
                (checkpoint.manifest(), checkpoint.path().display());
            output::note(format_args!("exported step {step} of the job `{job}`, from {path}"));
            say(file.display())
        }
    }
}

fn inspect(dir: &Path, json: bool) -> Result {
    let checkpoint = Checkpoint::open(dir).map_err(Error::bad_input)?;
    let (manifest, digest) =
        (checkpoint.manifest(), checkpoint.digest().map_err(Error::bad_input)?);
    if json {
        let describe = |saved: &SavedParameter| {
            let (parameter, (kind, shape)) = (&saved.parameter, kind_and_shape(saved));
            let about = json!({
                "kind": kind, "shape": shape, "optimizer": parameter.optimizer(), "slots": slots(saved),
                "updates": saved.updates, "storage": parameter.storage(),
            });
            (parameter.name().to_owned(), about)
        };
        return say_json(&json!({
            "path": checkpoint.path().to_string_lossy(), "format": FORMAT, "job": manifest.job, "step": manifest.position.step,
            "first_step": manifest.position.first_step, "digest": digest, "seed": manifest.seed, "shards": manifest.shards(), "bytes": manifest.bytes(),
            "optimizers": manifest.plugins.optimizers, "placements": manifest.plugins.placements,
            "handlers": manifest.plugins.handlers, "increments": manifest.increments(),
            "parameters": manifest.model().map(describe).collect::<Map<String, Value>>(),
        }));
    }
    let (path, size) = (checkpoint.path().display(), output::bytes(manifest.bytes()));
    say(format_args!("{path}: intact, {size} in {} shards", manifest.shards()))?;
    say(format_args!("job: {}\nstep: {}\ndigest: {digest}", manifest.job, manifest.position.step))?;
    if manifest.position.first_step > 0 {
        say(format_args!("first step of its data: {}", manifest.position.first_step))?;
    }
    output::plugins(&manifest.plugins).try_for_each(say)?;
    let row = |saved: &SavedParameter| {
        let (parameter, (kind, shape)) = (&saved.parameter, kind_and_shape(saved));
        [
            parameter.name().into(),
            kind.into(),
            format!("{shape:?}{}", parameter.storage()),
            parameter.optimizer().into(),
            slots(saved).join(", "),
        ]
    };
    say(format_args!(
        "\n{}",
        table(["PARAMETER", "KIND", "SHAPE", "OPTIMIZER", "SLOTS"], manifest.model().map(row))
    ))
}

fn kind_and_shape(saved: &SavedParameter) -> (&'static str, Vec<u64>) {
    match saved.parameter.kind() {
        Kind::Table { dim, .. } => ("table", vec![saved.keys, u64::from(*dim)]),
        Kind::Dense { shape } if saved.parameter.is_trained() => ("dense", shape.clone()),
        Kind::Dense { shape } => ("buffer", shape.clone()),
    }
}

fn slots(saved: &SavedParameter) -> Vec<&str> {
    saved.slots.iter().map(|slot| slot.name.as_str()).collect()
}
