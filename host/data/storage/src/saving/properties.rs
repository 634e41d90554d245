//! Manifests, shard files and increments, on seeded input.

use std::fs;
use std::path::Path;

use parking_lot::Mutex;
use sateen_cases::{Case, check, scratch};
use sateen_checkpoint::{
    Checkpoint, Contents, ExportError, Item, MANIFEST, Manifest, Result, SavedFile, checksum,
};
use sateen_model::{Dtype, Mode, ShardId};
use serde_json::json;
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_128;

use super::series::Series;
use super::write::write_shards;
use crate::properties::{Rows, Training, empty, rows};

/// Trains a shard, and saves it whole and then as some increments. Returns the last checkpoint.
fn saved(case: &mut Case) -> (TempDir, Rows) {
    let ((mut shard, schemas), mut last) = (empty(), None::<TempDir>);
    let mut training = Training::begin(case, &mut shard, &schemas);
    let shard = Mutex::new(shard);
    for save in 0..case.u64(1..4) {
        (0..case.u8(1..4)).for_each(|_| training.step(case, &mut shard.lock()));
        let (folder, series) = (scratch(), Series::new(last.as_ref().map(TempDir::path), 9));
        shard.lock().freeze(save, Some(&series));
        let contents = write_shards(&[&shard], save, folder.path(), &0.into()).unwrap();
        shard.lock().thaw(save);
        let manifest = json!({"job": "j", "step": save, "trainers": [], "pieces": {}, "declared": {}, "seed": 0, "optimizers": {}, "placements": {}, "handlers": {}, "contents": contents});
        let manifest: Manifest = serde_json::from_value(manifest).unwrap();
        assert_eq!(manifest.increments() as u64, save);
        manifest.write(folder.path()).unwrap();
        last = Some(folder);
    }
    (last.unwrap(), rows(&shard.lock()))
}

fn restore(folder: &Path) -> Result<Rows> {
    let (mut shard, schemas) = empty();
    shard.restore(&Checkpoint::open(folder)?, &schemas, Mode::Sync)?;
    Ok(rows(&shard))
}

/// Runs `read` so many times, each with one file damaged, which it is told.
fn with_damage(case: &mut Case, folder: &Path, times: u32, read: impl Fn(&Path)) {
    let files = Checkpoint::open(folder).unwrap().files_of(&[ShardId(0)]);
    let wholes = Vec::from_iter(files.iter().map(|file| fs::read(file).unwrap()));
    for _ in 0..times {
        let place = case.usize(..files.len());
        fs::write(&files[place], case.damage(&wholes[place])).unwrap();
        read(&files[place]);
        for place in [place, files.len() - 1] {
            fs::write(&files[place], &wholes[place]).unwrap();
        }
    }
}

/// Makes the checksums match, as a writer with a fault would.
fn reseal(folder: &Path, damaged: &Path) {
    let path = folder.join(MANIFEST);
    let text = String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
    let mut body = text.split_once('\n').unwrap_or_default().1.to_owned();
    if damaged != path {
        let (mut manifest, bytes) = (Manifest::read(folder).unwrap(), fs::read(damaged).unwrap());
        let Contents { files, increments, .. } = &mut manifest.contents;
        let place = damaged.extension().map_or(0, |it| it.to_str().unwrap().parse().unwrap());
        *files.values_mut().chain(increments.values_mut().flatten()).nth(place).unwrap() =
            SavedFile { bytes: bytes.len() as u64, xxh3_128: checksum(xxh3_128(&bytes)) };
        body = serde_json::to_string(&manifest).unwrap();
    }
    let sum = checksum(xxh3_128(body.as_bytes()));
    fs::write(&path, format!("sateen-checkpoint 2 {sum}\n{body}")).unwrap();
}

#[test]
fn a_checkpoint_gives_the_rows_that_were_saved_or_names_the_damaged_file() {
    check(40, |case| {
        let (folder, expected) = saved(case);
        assert_eq!(restore(folder.path()).unwrap(), expected);
        with_damage(case, folder.path(), 30, |damaged| match restore(folder.path()) {
            // No checksum covers the manifest's version.
            Ok(rows) => assert!(rows == expected && damaged.ends_with(MANIFEST)),
            Err(error) => assert_eq!(error.path, damaged),
        });
    });
}

#[test]
fn nonsense_with_matching_checksums_is_refused_or_gives_a_sound_shard() {
    check(60, |case| {
        let (folder, _) = saved(case);
        with_damage(case, folder.path(), 40, |damaged| {
            reseal(folder.path(), damaged);
            let checkpoint = Checkpoint::open(folder.path());
            let is_sound = checkpoint.as_ref().is_ok_and(|it| it.digest().is_ok());
            let exported =
                checkpoint.map(|it| it.export(&scratch().path().join("export"), Dtype::Int8));
            assert!(!matches!(exported, Ok(Err(ExportError::Write(_)))));
            assert!(restore(folder.path()).is_err() || is_sound);
        });
    });
}

#[test]
fn a_manifest_past_its_limit_is_refused_unread() {
    let folder = scratch();
    fs::File::create(folder.path().join(MANIFEST)).unwrap().set_len((64 << 20) + 1).unwrap();
    let error = Checkpoint::open(folder.path()).unwrap_err();
    assert_eq!(error.reason, "a manifest can have at most 64 MiB");
}

#[test]
fn increments_give_the_same_rows_in_any_number_of_passes() {
    check(20, |case| {
        let (folder, _) = saved(case);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let [once, often] = [u64::MAX, 5].map(|ids_a_pass| {
            let mut rows = Vec::new();
            let read = checkpoint.read_in_passes(ShardId(0), ids_a_pass, |saved, item| {
                if let Item::Keys(it) | Item::Candidates(it) = item {
                    let weights = it.columns[0].chunks(it.columns[0].len() / it.keys.len());
                    let bits = weights.map(|row| bytemuck::cast_slice::<_, u32>(row).to_vec());
                    rows.extend(it.keys.iter().map(|&key| (saved.parameter.id(), key)).zip(bits));
                }
                Ok(())
            });
            read.unwrap();
            rows.sort();
            rows
        });
        assert_eq!(once, often);
    });
}
