//! Checks the properties that the host relies on in an optimizer, and that it converges.

use std::ops::Range;
use std::time::Instant;

use sateen_model::{Batch, SLICE_VALUES};
use sateen_sandbox::{Optimizer, OptimizerPlugin, Settings};

use super::{Check, Outcome};

/// The widest row, which is also the largest batch.
const WIDEST: usize = 65_536;
/// The step limit of the convergence check, enough for the smallest usual learning rate.
const MOST_STEPS: u64 = 20_000;

type Result<T> = std::result::Result<T, String>;
type Test = fn(&dyn Fn() -> Result<Optimizer>) -> Outcome;

const TESTS: [(&str, Test); 6] = [
    ("limits", limits),
    ("determinism", determinism),
    ("batch cuts", cuts),
    ("odd lengths", odd_lengths),
    ("convergence", convergence),
    ("speed", speed),
];

/// Runs all checks. Each gets its own plugin instances, since a fault ends an instance.
pub(super) fn check(plugin: &OptimizerPlugin, params: &Settings) -> Vec<Check> {
    let new = || plugin.configure(params).map_err(|error| error.to_string());
    TESTS.map(|(name, test)| Check::new(name, test(&new))).into()
}

/// Rows with their slots. A width of 0 stands for a dense tensor.
#[derive(Clone)]
struct Rows {
    columns: Vec<Vec<f32>>,
    rows: usize,
    width: usize,
    updates: u64,
}

/// `len` random values between -1 and 1.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * random.f32() - 1.0).collect()
}

impl Rows {
    fn new(optimizer: &Optimizer, rows: usize, width: usize) -> Self {
        let slots =
            optimizer.slots().iter().map(|it| vec![it.initial; rows * it.width(width.max(1))]);
        let columns = [noise(0, rows * width.max(1))].into_iter().chain(slots).collect();
        Self { columns, rows, width, updates: 0 }
    }

    fn noise(&self) -> Vec<f32> {
        noise(self.updates + 1, self.columns[0].len())
    }

    /// One update, in batches of `cut` rows.
    fn step(&mut self, optimizer: &mut Optimizer, gradients: &[f32], cut: usize) -> Result<()> {
        let (step, width, sparse, rows) =
            (self.updates, self.width.max(1), self.width > 0, self.rows);
        self.updates += 1;
        for start in (0..rows).step_by(cut) {
            let of = |values: &[f32]| -> Range<usize> {
                start * values.len() / rows..(start + cut).min(rows) * values.len() / rows
            };
            let columns = &Vec::from_iter(self.columns.iter().map(|it| it[of(it)].to_vec()));
            let batch = Batch {
                columns,
                gradients: &gradients[of(gradients)],
                width,
                sparse,
                step,
                updates: step + 1,
                tuning: None,
            };
            let new = optimizer
                .update(&batch)
                .map_err(|fault| format!("in update {}: {fault}", step + 1))?;
            for (column, new) in self.columns.iter_mut().zip(new) {
                let range = of(column);
                column[range].copy_from_slice(new);
            }
        }
        Ok(())
    }

    /// The bits of all columns after a few updates.
    fn trained(mut self, optimizer: &mut Optimizer, cut: usize) -> Result<Vec<u32>> {
        (0..5).try_for_each(|_| self.step(optimizer, &self.noise(), cut))?;
        Ok(self.columns.concat().iter().map(|value| value.to_bits()).collect())
    }
}

fn limits(new: &dyn Fn() -> Result<Optimizer>) -> Outcome {
    let mut optimizer = new()?;
    for (case, rows, width, size, updates) in [
        ("a gradient of 0", 16, 4, 0.0, 0),
        ("a tiny gradient", 16, 4, 1e-30, 0),
        ("a large gradient", 16, 4, 1e6, 0),
        ("a late step", 16, 4, 1.0, 1 << 40),
        ("the widest row", 1, WIDEST, 1.0, 0),
        ("the longest slice", 2 * SLICE_VALUES - 1, 0, 1.0, 0),
    ] {
        let mut all = Rows { updates, ..Rows::new(&optimizer, rows, width) };
        let gradients = Vec::from_iter(all.noise().iter().map(|it| it * size));
        all.step(&mut optimizer, &gradients, rows).map_err(|why| format!("with {case}, {why}"))?;
    }
    Ok("finite, and within its time and memory, on extreme batches".into())
}

fn determinism(new: &dyn Fn() -> Result<Optimizer>) -> Outcome {
    let (mut first, mut second) = (new()?, new()?);
    let rows = Rows::new(&first, 50, 8);
    let bits = rows.clone().trained(&mut first, 50)?;
    for (optimizer, who) in [(&mut second, "another instance"), (&mut first, "a later call")] {
        if rows.clone().trained(optimizer, 50)? != bits {
            return Err(format!(
                "{who} gives other bits for the same batch; keep all state in slots"
            ));
        }
    }
    Ok("the same bits from another instance, and from later calls".into())
}

fn same_when_cut(
    optimizer: &mut Optimizer,
    rows: usize,
    width: usize,
    cuts: &[usize],
) -> Result<()> {
    let all = Rows::new(optimizer, rows, width);
    let whole = all.clone().trained(optimizer, rows)?;
    for &cut in cuts {
        if all.clone().trained(optimizer, cut)? != whole {
            let width = width.max(1);
            return Err(format!(
                "{rows} rows of width {width} get other bits in batches of {cut}; a row's result must \
                 depend on that row alone"
            ));
        }
    }
    Ok(())
}

fn cuts(new: &dyn Fn() -> Result<Optimizer>) -> Outcome {
    let mut optimizer = new()?;
    [0, 1, 16]
        .into_iter()
        .try_for_each(|width| same_when_cut(&mut optimizer, 256, width, &[1, 4, 16, 100]))?;
    Ok("the same bits however a batch is cut".into())
}

fn odd_lengths(new: &dyn Fn() -> Result<Optimizer>) -> Outcome {
    let mut optimizer = new()?;
    for (rows, width) in [3, 17, 63].into_iter().flat_map(|rows| [0, 3, 7, 17].map(|it| (rows, it)))
    {
        same_when_cut(&mut optimizer, rows, width, &[1, 2])?;
    }
    // A SIMD loop that misses the remainder would leave the last values unchanged.
    let mut all = Rows::new(&optimizer, 3, 7);
    all.columns[0].fill(0.5);
    all.step(&mut optimizer, &[1.0; 21], 3)?;
    match all.columns[0].iter().position(|&weight| (weight == 0.5) != (all.columns[0][0] == 0.5)) {
        Some(place) => {
            Err(format!("of 21 equal weights and gradients, it treats number {place} otherwise"))
        }
        None => Ok("no value is missed at any width or length".into()),
    }
}

/// Checks convergence on a quadratic loss: half the squared distance to a target.
fn convergence(new: &dyn Fn() -> Result<Optimizer>) -> Outcome {
    let mut optimizer = new()?;
    let mut all = Rows::new(&optimizer, 8, 8);
    let target = all.noise();
    let gradients =
        |all: &Rows| Vec::from_iter(all.columns[0].iter().zip(&target).map(|(it, to)| it - to));
    let loss = |all: &Rows| gradients(all).iter().map(|it| it * it).sum::<f32>();
    let first = loss(&all);
    while loss(&all) > first / 2.0 {
        if all.updates == MOST_STEPS {
            let share = loss(&all) / first;
            return Err(format!(
                "after {MOST_STEPS} steps, a quadratic loss is {share:.2} times what it was"
            ));
        }
        all.step(&mut optimizer, &gradients(&all), 8)?;
    }
    Ok(format!("it halves a quadratic loss in {} steps", all.updates))
}

fn speed(new: &dyn Fn() -> Result<Optimizer>) -> Outcome {
    let mut optimizer = new()?;
    let all = Rows::new(&optimizer, SLICE_VALUES / 16, 16);
    let (columns, gradients) = (&all.columns, &all.noise());
    let (mut times, began) = (Vec::new(), Instant::now());
    for step in (0..501).take_while(|&step| step == 0 || began.elapsed().as_secs() < 1) {
        let (batch, start) = (
            Batch {
                columns,
                gradients,
                width: 16,
                sparse: true,
                step,
                updates: step + 1,
                tuning: None,
            },
            Instant::now(),
        );
        optimizer.update(&batch).map_err(|fault| fault.to_string())?;
        times.push(start.elapsed());
    }
    times.sort();
    let nanoseconds = times[times.len() / 2].as_secs_f64() * 1e9 / SLICE_VALUES as f64;
    Ok(format!("{nanoseconds:.2} ns a value, with the copies in and out"))
}
