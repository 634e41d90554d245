//! Admission, eviction and 16-bit rows.

use std::collections::BTreeMap;

use sateen_client::{Error, Init, Job, Precision, Table, TableOptions};
use sateen_model::Precision::{Bfloat16, Float16};
use sateen_model::{Epoch, Sharding, mix};
use sateen_wire::{Link, ServerStub, block_on};

use crate::data::checkpoints::ADAM;
use crate::data::parameters::{ASYNC, MODES};
use crate::data::protocol::addresses;
use crate::harness::{PATIENT, REPLICATED, Running, SGD, Site, assert_contains, eventually};

/// So that small caps leave each shard some rows.
pub(crate) const FEW_SHARDS: &str = "servers.shards = 6";

pub(crate) fn options() -> TableOptions {
    TableOptions::default()
}

pub(crate) fn zeros(job: &Job, name: &str, dim: usize, options: TableOptions) -> Table {
    job.table_with(name, dim, "default", Init::Zeros, options).unwrap()
}

/// One step that adds 1 to the rows of `ids`, under [`SGD`].
pub(crate) fn count(trainer: &Job, table: &Table, ids: &[u64]) -> Result<(), Error> {
    table.push(ids, &vec![-1.0; ids.len() * table.dim()]).unwrap();
    trainer.step()
}

/// Trains on to step `last`, on tables in which ids are admitted, forgotten and evicted all along.
/// The released checkpoint of format 2 comes from it.
pub(crate) fn churn_until(trainer: &Job, last: u64) {
    let half = options().dtype(Float16).transfer(Bfloat16);
    let all = [
        ("capped", options().max_rows(40)),
        ("aged", options().dtype(Bfloat16).admit_after(2).evict_after(4)),
        ("both", half.admit_after(3).max_candidates(70).evict_after(6).max_rows(30)),
    ];
    let tables = all.map(|(name, options)| {
        trainer.table_with(name, 3, "default", Init::Normal { std: 0.5 }, options).unwrap()
    });
    for step in trainer.current_step().unwrap()..last {
        let mut random = fastrand::Rng::with_seed(step * 100 + u64::from(trainer.instance()));
        for table in &tables {
            let ids = Vec::from_iter((0..20).map(|_| random.u64(..120)));
            let rows = table.pull(&ids).unwrap();
            table.push(&ids, &Vec::from_iter(rows.iter().map(|it| it - random.f32()))).unwrap();
        }
        trainer.step().unwrap();
    }
}

/// Runs a job of two trainers to its end, and returns its digest.
pub(crate) fn digest_after_churn(site: &Site, flags: &str, servers: u32, last: u64) -> String {
    let job = site.start_with(flags, servers, 2, &[ADAM, FEW_SHARDS]);
    job.train(|trainer| churn_until(trainer, last));
    job.complete();
    site.digest("checkpoints")
}

#[track_caller]
fn assert_invalid<T>(outcome: Result<T, Error>, expected: &str) {
    let Err(Error::Invalid(message)) = outcome else { panic!("not refused: {expected}") };
    assert_contains(message, expected);
}

#[test]
fn an_id_gets_its_row_in_exactly_the_nth_step_with_it() {
    let site = Site::new();
    site.start(2, 2, &[SGD]).train(|trainer| {
        let table = zeros(trainer, "t", 1, options().admit_after(3));
        for (value, rows) in [(0.0, 0), (0.0, 0), (4.0, 1), (8.0, 1)] {
            // Neither duplicates, nor other trainers, nor pulls add to the count.
            count(trainer, &table, &[7; 4]).unwrap();
            assert_eq!((table.pull(&[7]).unwrap()[0], table.rows().unwrap()), (value, rows));
        }
    });
}

#[test]
fn a_warm_start_needs_no_admission_and_keeps_to_the_cap() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, FEW_SHARDS]);
    let trainer = job.trainer(0);
    let table = zeros(&trainer, "t", 1, options().admit_after(9).max_rows(50));
    table.warm_start(&[1], &[5.0]).unwrap();
    count(&trainer, &table, &[1, 2]).unwrap();
    assert_eq!(table.pull(&[1, 2]).unwrap(), [6.0, 0.0]);
    table.warm_start(&Vec::from_iter(0..500), &[5.0; 500]).unwrap();
    assert_eq!(table.rows().unwrap(), 50);
}

#[test]
fn a_row_goes_in_the_step_that_is_due_even_where_no_gradient_comes() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(2, 1, &[SGD, mode]);
        let trainer = job.trainer(0);
        let table = zeros(&trainer, "t", 1, options().evict_after(3));
        count(&trainer, &table, &Vec::from_iter(0..500)).unwrap();
        let rows = [(); 4].map(|()| count(&trainer, &table, &[0]).and(table.rows()).unwrap());
        // There, it is the next step's push that tells the time.
        assert_eq!(rows, [500, 500, if mode == ASYNC { 500 } else { 1 }, 1]);
        assert_eq!(table.pull(&[0, 1]).unwrap(), [5.0, 0.0]);
    }
}

/// What docs/tables.md promises of rows, or of candidates: each id's number, and its last step.
#[derive(Default)]
struct Kept(BTreeMap<u64, (f32, u64)>);

impl Kept {
    fn add(&mut self, id: u64, more: f32, step: u64) -> f32 {
        let entry = self.0.entry(id).or_default();
        *entry = (entry.0 + more, step);
        entry.0
    }

    fn evict(&mut self, steps: u64, lifetime: u64, cap: u64) {
        self.0.retain(|_, (_, used)| *used + lifetime >= steps);
        let mut newest_first = Vec::from_iter(self.0.iter().map(|(&id, it)| (it.1, mix(id), id)));
        newest_first.sort_by(|a, b| b.cmp(a));
        let mut room = Vec::from_iter((0..6).map(|shard| cap / 6 + u64::from(shard < cap % 6)));
        for (_, _, id) in newest_first {
            match &mut room[Sharding::new(6).unwrap().of_row(id).0 as usize] {
                0 => _ = self.0.remove(&id),
                room => *room -= 1,
            }
        }
    }
}

#[test]
fn random_pushes_leave_the_rows_that_a_simple_model_has() {
    const MANY: u64 = 1000;
    let ids = Vec::from_iter(0..150);
    for mode in MODES {
        let site = Site::new();
        let job = site.start(2, 1, &[SGD, FEW_SHARDS, mode]);
        let (trainer, mut random) = (job.trainer(0), fastrand::Rng::with_seed(1));
        let limits = [
            (1, MANY, 4, MANY),
            (1, MANY, MANY, 40),
            (1, MANY, MANY, 4),
            (3, 50, MANY, MANY),
            (3, MANY, 5, MANY),
            (2, 45, 6, 33),
        ];
        let mut all = limits.map(|limits @ (admit, candidates, lifetime, cap)| {
            let options = options().admit_after(admit).max_candidates(candidates);
            let options = options.evict_after(lifetime).max_rows(cap);
            let table = zeros(&trainer, &format!("{limits:?}"), 1, options);
            (limits, table, Kept::default(), Kept::default())
        });
        for step in 0..80 {
            for ((admit, candidates, lifetime, cap), table, rows, seen) in &mut all {
                let pushed = Vec::from_iter((0..random.u32(..60)).map(|_| random.u64(..150)));
                table.push(&pushed, &vec![-1.0; pushed.len()]).unwrap();
                for &id in ids.iter().filter(|id| pushed.contains(id)) {
                    if rows.0.contains_key(&id) || seen.add(id, 1.0, step) == *admit as f32 {
                        seen.0.remove(&id);
                        rows.add(id, pushed.iter().filter(|&&it| it == id).count() as f32, step);
                    }
                }
                let steps = step + u64::from(mode != ASYNC);
                rows.evict(steps, *lifetime, *cap);
                seen.evict(steps, *lifetime, *candidates);
            }
            trainer.step().unwrap();
            for (limits, table, Kept(rows), _) in &all {
                let expected = ids.iter().map(|id| rows.get(id).map_or(0.0, |it| it.0));
                assert_eq!(
                    (table.pull(&ids).unwrap(), table.rows().unwrap()),
                    (expected.collect(), rows.len() as u64),
                    "{limits:?} in step {step}, {mode}"
                );
            }
        }
    }
}

#[test]
fn f12_an_id_that_returns_after_eviction_has_fresh_values_and_fresh_slots() {
    let site = Site::new();
    let job = site.start(1, 1, &["optimizers.sums.plugin = 'adagrad'", FEW_SHARDS]);
    let (trainer, init) = (job.trainer(0), Init::Normal { std: 1.0 });
    let ids = Vec::from_iter(0..200);
    for (name, options) in [("t", options().evict_after(1)), ("u", options().max_rows(6))] {
        let table = trainer.table_with(name, 4, "sums", init, options).unwrap();
        let initial = table.pull(&ids).unwrap();
        count(&trainer, &table, &ids).unwrap();
        let first = table.pull(&ids).unwrap();
        assert_ne!(first, initial);
        // They evict `ids`, and leave them memory that holds other values.
        for others in [200..400, 400..600] {
            table.push(&Vec::from_iter(others), &[100.0; 800]).and(trainer.step()).unwrap();
        }
        assert_eq!(table.pull(&ids).unwrap(), initial);
        count(&trainer, &table, &ids).unwrap();
        assert_eq!(table.pull(&ids).unwrap(), first);
    }
}

/// The first server's, as it is now. The status would have that of its last report.
pub(crate) fn memory_used(job: &Running<'_>) -> u64 {
    let (address, credentials) = (addresses(job).remove(0), job.dir().credentials().unwrap());
    let report =
        async { ServerStub::connect(&address, &credentials).await?.report(Epoch(1), None).await };
    block_on(report).unwrap().unwrap().memory_used
}

#[test]
fn memory_stays_flat_while_new_ids_keep_coming() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(1, 1, &[SGD, FEW_SHARDS, mode]);
        let trainer = job.trainer(0);
        let all = [
            ("capped", options().max_rows(3000)),
            ("aged", options().evict_after(3)),
            ("unseen", options().admit_after(2).max_candidates(3000)),
        ];
        let tables = all.map(|(name, options)| zeros(&trainer, name, 4, options));
        let [early, late] = [0..15, 15..90].map(|steps| {
            for step in steps {
                let ids = Vec::from_iter(step * 1000..(step + 1) * 1000);
                tables.iter().for_each(|table| table.push(&ids, &[1.0; 4000]).unwrap());
                trainer.step().unwrap();
            }
            memory_used(&job)
        });
        assert!(early > 6000 * 16 && late < early + early / 10, "from {early} to {late} bytes");
        assert_eq!([&tables[0], &tables[2]].map(|it| it.rows().unwrap()), [3000, 0]);
    }
}

/// For values that are normal numbers in both forms.
fn fits(value: f32, precision: Precision) -> bool {
    value.to_bits().trailing_zeros() >= if precision == Float16 { 13 } else { 16 }
}

#[test]
fn updates_too_small_for_16_bits_add_up() {
    let ids = Vec::from_iter(0..250);
    for mode in MODES {
        let site = Site::new();
        let job = site.start(1, 1, &[SGD, FEW_SHARDS, mode]);
        let trainer = job.trainer(0);
        // A tenth of the gap between two values, which rounding to the nearest would drop.
        for (dtype, small) in [(Float16, 0.1 / 1024.0), (Bfloat16, 0.1 / 128.0)] {
            let table = zeros(&trainer, &dtype.to_string(), 4, options().dtype(dtype));
            table.warm_start(&ids, &[1.0; 1000]).unwrap();
            for _ in 0..50 {
                table.push(&ids, &[-small; 1000]).unwrap();
                // Outside sync mode, many updates can share a step.
                (mode != ASYNC).then(|| trainer.step().unwrap());
            }
            let values = table.pull(&ids).unwrap();
            assert!(values.iter().all(|&it| fits(it, dtype)));
            let gains = Vec::from_iter(values.iter().map(|it| (it - 1.0) / small));
            let mean = gains.iter().sum::<f32>() / 1000.0;
            // With the same noise in each update, a value would gain 0 or 500.
            assert!((mean - 50.0).abs() < 3.0 && gains.iter().all(|&it| it < 200.0), "{mean}");
        }
    }
}

#[test]
fn a_16_bit_row_is_rounded_from_the_start_and_never_becomes_infinite() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    for (dtype, largest, beyond) in [(Float16, 65_504.0, 1e6), (Bfloat16, 3.389_531_4e38, 3.4e38)] {
        let (name, init) = (dtype.to_string(), Init::Uniform { bound: 9.0 });
        let table = trainer.table_with(&name, 2, "default", init, options().dtype(dtype)).unwrap();
        let initial = table.pull(&[1, 2]).unwrap();
        assert!(initial.iter().all(|&it| it != 0.0 && fits(it, dtype)), "{initial:?}");
        table.push(&[1, 2], &[0.0, 0.0, -beyond, beyond]).and(trainer.step()).unwrap();
        assert_eq!(table.pull(&[1, 2]).unwrap(), [initial[0], initial[1], largest, -largest]);

        let refused = table.warm_start(&[3, 4], &[0.0, 0.0, 0.0, beyond]);
        assert_invalid(refused, &format!("in the row for id 4 is too large for {dtype}"));
        assert_eq!(table.rows().unwrap(), 2);
    }
}

#[test]
fn a_16_bit_transfer_rounds_what_one_handle_sends_and_gets() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    // An odd number of values in many messages.
    let (trainer, ids) = (job.trainer(0), Vec::from_iter(0..70_001));
    for (transfer, third, beyond) in
        [(Float16, 0.333_251_95, 7e4), (Bfloat16, 0.333_984_38, 3.4e38)]
    {
        let [exact, half] = [options(), options().transfer(transfer)]
            .map(|options| zeros(&trainer, &transfer.to_string(), 3, options));
        let thirds = vec![-1.0 / 3.0; 3 * ids.len()];
        exact.push(&[u64::MAX], &thirds[..3]).unwrap();
        half.push(&ids, &thirds).and(trainer.step()).unwrap();
        assert!(exact.pull(&ids).unwrap() == vec![third; thirds.len()]);
        assert!(half.pull(&ids).unwrap() == vec![third; thirds.len()]);
        assert_eq!([&exact, &half].map(|it| it.pull(&[u64::MAX]).unwrap()[0]), [1.0 / 3.0, third]);

        // It is the sum that is sent.
        let refused = half.push(&[5, 5], &[beyond / 2.0; 6]);
        assert_invalid(refused, &format!("for id 5 is too large to send as {transfer}"));
        trainer.step().unwrap();
        assert_eq!(exact.pull(&[5]).unwrap(), [third; 3]);
    }
}

#[test]
fn impossible_options_and_those_that_differ_from_the_tables_are_refused() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let trainer = job.trainer(0);
    let own = options().dtype(Float16).max_rows(100);
    let table = zeros(&trainer, "t", 1, own);
    for (options, expected) in [
        (own.admit_after(0), "`admit_after` must be from 1 to 1000000"),
        (own.admit_after(1_000_001), "`admit_after` must be from 1 to 1000000"),
        (own.max_candidates(0), "`max_candidates` must be at least 1"),
        (own.evict_after(0), "`evict_after` must be at least 1"),
        (own.max_rows(0), "`max_rows` must be at least 1"),
        (options(), "dtype float16, max_rows 100 under optimizer `default`, so it cannot be"),
        (own.dtype(Bfloat16), "dtype bfloat16"),
        (own.admit_after(2), "admit_after 2"),
        (own.evict_after(u64::MAX), "evict_after 18446744073709551615"),
        (own.max_rows(101), "max_rows 101"),
    ] {
        assert_invalid(trainer.table_with("t", 1, "default", Init::Zeros, options), expected);
    }
    count(&trainer, &table, &[1]).unwrap();
    assert_eq!(table.pull(&[1]).unwrap(), [1.0]);
}

#[test]
fn the_digest_is_the_same_on_any_servers_and_across_a_resume() {
    let site = Site::new();
    let on_one = digest_after_churn(&site, "", 1, 30);
    assert_eq!(digest_after_churn(&site, "", 3, 30), on_one);

    let job = site.start(3, 2, &[ADAM, FEW_SHARDS]);
    job.train(|trainer| churn_until(trainer, 26));
    site.sateen("stop job").succeeds();
    assert_ne!(site.digest("checkpoints"), on_one);
    assert_eq!(digest_after_churn(&site, "--resume checkpoints", 2, 30), on_one);
}

/// Rows are short-lived, and errors with them. So a digest is taken soon after each disturbance.
#[test]
fn counts_and_last_uses_survive_failover_and_scaling() {
    let digests = |disturb: &dyn Fn(&Site, &Running<'_>, u64)| {
        let site = Site::new();
        let job = site.start(2, 2, &[ADAM, FEW_SHARDS, REPLICATED, PATIENT]);
        [1, 2, 3, 4].map(|round| {
            job.train(|trainer| churn_until(trainer, round * 10));
            disturb(&site, &job, round);
            job.train(|trainer| churn_until(trainer, round * 10 + 3));
            site.sateen("checkpoint save job saved").succeeds();
            site.digest("saved")
        })
    };
    let disturbed = digests(&|site, job, round| {
        job.recovered();
        match round {
            1 | 3 => job.kill("servers/0"),
            _ => _ = site.sateen(&format!("scale job servers={}", 6 - round)).succeeds(),
        }
    });
    assert_eq!(disturbed, digests(&|_, _, _| ()));
}

#[test]
fn shards_that_move_while_rows_come_and_go_arrive_whole() {
    let site = Site::new();
    let job = site.start(2, 2, &[ADAM, FEW_SHARDS, REPLICATED, PATIENT]);
    let rounds = job.train_during(churn_until, || {
        site.sateen("scale job servers=4").succeeds();
        job.kill("servers/1");
        eventually("the failover", || job.events("failover").pop());
    });
    job.complete();
    assert_eq!(site.digest("checkpoints"), digest_after_churn(&site, "", 1, rounds));
}

#[test]
fn a_warm_start_that_is_repeated_brings_back_no_evicted_row() {
    let (old, new) = (Vec::from_iter(0..300), Vec::from_iter(300..600));
    let warm = |trainer: &Job| {
        [("capped", options().max_rows(60)), ("aged", options().evict_after(2))].map(
            |(name, options)| {
                let table = zeros(trainer, name, 1, options);
                table.warm_start(&old, &[5.0; 300]).unwrap();
                table
            },
        )
    };
    let contents =
        |tables: [Table; 2]| tables.map(|it| [&old, &new].map(|ids| it.pull(ids).unwrap()));
    for mode in MODES {
        let site = Site::new();
        let job = site.start(2, 1, &[SGD, FEW_SHARDS, mode]);
        let trainer = job.trainer(0);
        // A table that comes late must keep its warm start all the same.
        (0..9)
            .for_each(|_| count(&trainer, &zeros(&trainer, "early", 1, options()), &new).unwrap());
        let tables = warm(&trainer);
        assert_eq!(tables.each_ref().map(|it| it.rows().unwrap()), [60, 300]);
        for _ in 0..4 {
            tables.iter().for_each(|table| table.push(&new, &[-1.0; 300]).unwrap());
            trainer.step().unwrap();
        }
        let trained = contents(tables);
        assert!(trained.iter().all(|[old, new]| *old == [0.0; 300] && new.contains(&4.0)));
        assert_eq!(contents(warm(&trainer)), trained);
        drop(trainer);
        job.complete();

        // Fresh slots begin the count of updates anew.
        let job = site.start_with("--resume checkpoints", 1, 1, &[ADAM, FEW_SHARDS, mode]);
        assert_eq!(contents(warm(&job.trainer(0))), trained);
    }
}

#[test]
fn a_slow_async_trainers_rows_age_from_the_fastest_ones_step() {
    let site = Site::new();
    let job = site.start(2, 2, &[SGD, FEW_SHARDS, ASYNC, REPLICATED, PATIENT]);
    let (trainers, ids) = ([0, 1].map(|it| job.trainer(it)), Vec::from_iter(1..100));
    let [fast, slow] = trainers.each_ref().map(|it| zeros(it, "t", 1, options().evict_after(3)));
    (0..20).for_each(|_| count(&trainers[0], &fast, &[0]).unwrap());
    job.kill("servers/0");
    count(&trainers[1], &slow, &ids).unwrap();
    let rows = [(); 4].map(|()| count(&trainers[0], &fast, &[0]).and(fast.rows()).unwrap());
    assert_eq!(rows, [100, 100, 100, 1]);
}
