//! A model that is read from checkpoints, and smaller exports.

use std::fs;

use safetensors::Dtype;

use crate::client::following::contents;
use crate::data::checkpoints::{ADAM, entries, flip_a_bit, tensor};
use crate::data::increments::INCREMENTS;
use crate::data::tables::{FEW_SHARDS, churn_until, options, zeros};
use crate::harness::{SGD, Site, assert_contains};

#[test]
fn each_refresh_has_the_trainers_rows_and_reads_only_the_increments_that_it_lacks() {
    let site = Site::new();
    let job = site.start(2, 1, &[ADAM, FEW_SHARDS, INCREMENTS]);
    let (trainer, ids) = (job.trainer(0), Vec::from_iter(0..150));
    trainer.save(None).unwrap();
    let model = sateen_client::open(site.path("checkpoints")).unwrap();
    for step in (3..30).step_by(3) {
        churn_until(&trainer, step);
        let path = trainer.save(None).unwrap();
        // It has read this file if the shard has increments, and would now find it damaged.
        let known = path.join("shard-0000.1").exists().then(|| path.join("shard-0000"));
        known.iter().for_each(|file| flip_a_bit(file));
        assert_eq!([model.refresh(), model.refresh()], [Ok(true), Ok(false)]);
        known.iter().for_each(|file| flip_a_bit(file));

        let snapshot = model.snapshot();
        assert_eq!((snapshot.step(), model.checkpoint()), (step, Some(path.clone())));
        for table in trainer.tables().unwrap() {
            assert_eq!(snapshot.pull(table.name(), &ids), table.pull(&ids));
        }
        assert_eq!(contents(&snapshot), contents(&sateen_client::open(path).unwrap().snapshot()));
    }
}

#[test]
fn a_damaged_or_half_written_checkpoint_is_refused_by_name_and_the_open_model_stays() {
    let site = Site::new();
    let job = site.start(1, 1, &[ADAM, FEW_SHARDS]);
    let (trainer, folder) = (job.trainer(0), site.path("checkpoints"));
    churn_until(&trainer, 3);
    trainer.save(None).unwrap();
    let model = sateen_client::open(&folder).unwrap();
    let before = contents(&model.snapshot());
    churn_until(&trainer, 6);
    let newest = trainer.save(None).unwrap();
    for name in ["shard-0005", "shard-0000", "manifest"] {
        let (file, whole) = (newest.join(name), fs::read(newest.join(name)).unwrap());
        let damages: [&dyn Fn(); 3] = [
            &|| flip_a_bit(&file),
            &|| fs::write(&file, &whole[..whole.len() / 2]).unwrap(),
            &|| fs::remove_file(&file).unwrap(),
        ];
        for damage in damages {
            damage();
            let fresh = sateen_client::open(&folder).err().unwrap();
            assert_contains(fresh, file.to_str().unwrap());
            // It need not read again what it has read whole.
            if name != "shard-0000" {
                assert_contains(model.refresh().unwrap_err(), file.to_str().unwrap());
            }
            assert_eq!((model.step(), &contents(&model.snapshot())), (3, &before));
        }
        fs::write(&file, whole).unwrap();
    }
    assert_eq!(model.refresh(), Ok(true));
    assert_eq!(
        contents(&model.snapshot()),
        contents(&sateen_client::open(newest).unwrap().snapshot())
    );
    assert_eq!(entries(&folder).len(), 2);
}

#[test]
fn an_export_has_its_rows_in_float16_or_in_int8_with_scales() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    let table = zeros(&trainer, "t", 3, options());
    table.warm_start(&[2, 1, 3], &[254.0, -3.0, 0.5, 0.0, 0.0, 0.0, 1.0, -127.0, 2.4]).unwrap();
    trainer.dense("d", &[1], &[0.1], "default").unwrap();
    let export = |dtype: &str| {
        trainer.save(None).unwrap();
        site.sateen(&format!("checkpoint export checkpoints model --dtype {dtype}"))
    };
    export("int8").succeeds();
    let file = fs::read(site.path("model")).unwrap();
    let levels: Vec<i8> = vec![0, 0, 0, 127, -2, 0, 1, -127, 2];
    assert_eq!(tensor(&file, "t.weight"), (Dtype::I8, vec![3, 3], levels));
    assert_eq!(tensor(&file, "t.scale"), (Dtype::F32, vec![3], vec![0f32, 2.0, 1.0]));
    assert_eq!(tensor::<i64>(&file, "t.ids").2, [1i64, 2, 3]);
    assert_eq!(tensor::<f32>(&file, "d").2, [0.1f32]);
    export("float16").succeeds();
    let (dtype, _, bits) = tensor::<u16>(&fs::read(site.path("model")).unwrap(), "t.weight");
    assert_eq!((dtype, &bits[3..6]), (Dtype::F16, &[0x5bf0, 0xc200, 0x3800][..]));

    table.warm_start(&[4], &[0.0, 1e5, 0.0]).unwrap();
    export("float16").exits(2, "table `t` has 100000 for id 4, which float16 cannot hold");
    export("int4").exits(2, "float16, bfloat16 or int8");
}
