//! An optimizer's values that a trainer sends with its steps, and its slots from a trainer's side.

use sateen_client::{Job, Overrides, Setting};

use crate::data::checkpoints::ADAM;
use crate::data::parameters::MODES;
use crate::data::tables::{count, options, zeros};
use crate::harness::{SGD, Site, assert_contains, assert_near};

fn tuning(name: &str, value: f64) -> Overrides {
    [(name.to_owned(), vec![value])].into()
}

#[test]
fn a_tuning_goes_with_the_step_and_is_checked_by_the_plugin() {
    for mode in MODES {
        let site = Site::new();
        let momentum =
            "optimizers.default = { plugin = 'sgd', params = { lr = 1, momentum = 0.5 } }";
        let job = site.start(2, 1, &[momentum, "optimizers.plain.plugin = 'sgd'", mode]);
        let trainer = job.trainer(0);
        let [tuned, other] = ["tuned", "other"].map(|name| zeros(&trainer, name, 1, options()));
        // Without momentum the plugin has no slot, and the one that the servers keep waits.
        let steps = [
            (tuning("lr", 2.0), 2.0),
            (tuning("momentum", 0.25), 3.25),
            (tuning("momentum", 0.0), 4.25),
            (Overrides::new(), 5.875),
        ];
        for (values, expected) in steps {
            trainer.tune("default", &["tuned"], values).unwrap();
            other.push(&[1], &[-1.0]).and(count(&trainer, &tuned, &[1])).unwrap();
            assert_near(&tuned.pull(&[1]).unwrap(), &[expected]);
        }
        assert_near(&other.pull(&[1]).unwrap(), &[6.125]);
        assert!(job.events("plugin-swapped").is_empty());

        for (optimizer, values, expected) in [
            ("default", tuning("lr", -1.0), "`lr` of plugin `sgd` must be at least 0"),
            ("default", tuning("lr", f64::NAN), "finite"),
            ("default", tuning("rl", 1.0), "no parameter `rl`"),
            ("plain", tuning("momentum", 0.9), "needs the slot `momentum_buffer`"),
            ("none", tuning("lr", 1.0), "no optimizer `none`"),
        ] {
            assert_contains(trainer.tune(optimizer, &["tuned"], values).unwrap_err(), expected);
        }
    }
}

#[test]
fn the_first_trainer_that_pushes_decides_on_every_shard_and_over_a_swap() {
    let site = Site::new();
    let job = site.start(2, 3, &[SGD]);
    let step = |trainer: &Job| {
        let (table, ids) = (zeros(trainer, "t", 1, options()), Vec::from_iter(0..100));
        trainer.tune("default", &["t"], tuning("lr", 3.0 * f64::from(trainer.instance()))).unwrap();
        count(trainer, &table, [&[], &[1000][..], &ids][trainer.instance() as usize]).unwrap();
        (table.pull(&ids).unwrap(), trainer.swaps() > 0)
    };
    assert_eq!(job.train(step), vec![(vec![1.0; 100], false); 3]);
    site.sateen("swap job default sgd --param lr=100 --param maximize=true").succeeds();
    assert_eq!(job.train(step), vec![(vec![0.0; 100], true); 3]);
    let optimizer = job.trainer(0).optimizer("default").unwrap();
    assert_eq!(optimizer.settings["lr"], Setting::Number(100.0));
    assert!(optimizer.swaps > 0);
}

#[test]
fn slots_that_are_put_back_repeat_the_steps_after_them() {
    let rowwise = "optimizers.default = { plugin = 'rowwise-adagrad', params = { lr = 0.1 } }";
    for optimizer in [ADAM, rowwise] {
        let site = Site::new();
        let job = site.start(2, 1, &[optimizer]);
        let trainer = job.trainer(0);
        let table = zeros(&trainer, "t", 2, options());
        let dense = trainer.dense("d", &[30_000], &[0.0; 30_000], "default").unwrap();
        let train = |steps: std::ops::Range<u64>| {
            for step in steps {
                dense
                    .push(&Vec::from_iter((0..30_000).map(|it| (it as f32 + step as f32).sin())))
                    .unwrap();
                table.push(&[0, step], &[step as f32, 1.0, 2.0, 3.0]).and(trainer.step()).unwrap();
            }
            (table.pull(&[0, 1, 2, 3, 4, 5]).unwrap(), dense.pull().unwrap())
        };
        let (rows, weights) = train(1..3);
        let kept = ["t", "d"].map(|name| (name, trainer.slots(name).unwrap()));
        let later = train(3..6);

        let mut edits = vec![
            table.assignment(&[0, 1, 2, 3, 4, 5], &rows).unwrap(),
            dense.assignment(&weights).unwrap(),
        ];
        edits
            .extend(kept.iter().flat_map(|(name, it)| trainer.slot_replacement(name, it).unwrap()));
        trainer.amend(edits).unwrap();
        assert!(train(3..6) == later);
    }
}
