//! The parameters, slots, schedule and clipping of an optimizer that is written in Python.
//!
//! `host/plugin/kit/src/traced` joins this module with a *kernel*, which has the function's
//! arithmetic and its description.

use std::sync::LazyLock;

use sateen_sdk::{Batch, Optimizer, Params, Slot};

#[link(wasm_import_module = "kernel")]
unsafe extern "C" {
    safe fn description_words() -> usize;
    fn describe(to: *mut u64);
    /// `scalars` has the step, the updates, whether the batch is sparse, the width, and then the
    /// parameters. `columns` has the weights, the gradients and then the slots.
    fn run(scalars: *const f64, columns: *const *mut f32, values: usize, width: usize);
}

/// The name, the help, the WIT's name for the type, and the default.
type Parameter = (String, String, String, Vec<f64>);
/// The name, whether it is per row, and the initial value or else its place among the parameters.
type State = (String, bool, f32, Option<usize>);

static DESCRIPTION: LazyLock<(Vec<Parameter>, Vec<State>)> = LazyLock::new(|| {
    let mut words = vec![0; description_words()];
    // SAFETY: the kernel writes as many words as it has said.
    unsafe { describe(words.as_mut_ptr()) };
    let bytes = Vec::from_iter(words.into_iter().flat_map(u64::to_le_bytes));
    postcard::from_bytes(&bytes).expect("the kit has written it")
});

/// The values of all parameters, with those of a list side by side.
struct Traced(Vec<f64>);

impl Optimizer for Traced {
    fn new(params: &mut Params) -> Self {
        let read = |(name, help, kind, default): &Parameter| match &**kind {
            "numbers" => params.list(name, default, .., help),
            "boolean" => vec![f64::from(params.flag(name, default[0] != 0.0, help))],
            "integer" => vec![params.integer(name, default[0] as i64, .., help) as f64],
            _ if name == "lr" => vec![params.number(name, default[0], 0.0.., help)],
            _ => vec![params.number(name, default[0], .., help)],
        };
        Self(DESCRIPTION.0.iter().flat_map(read).collect())
    }

    fn slots(&self) -> Vec<Slot> {
        let slot = |(name, is_per_row, initial, place): &'static State| {
            let initial = place.map_or(*initial, |place| self.0[place] as f32);
            if *is_per_row {
                Slot::per_row(name, initial)
            } else {
                Slot::per_element(name, initial)
            }
        };
        DESCRIPTION.1.iter().map(slot).collect()
    }

    fn update(&self, batch: &mut Batch) {
        let Batch { weights, gradients, slots, width, sparse, step, updates, .. } = batch;
        let known = [*step as f64, *updates as f64, f64::from(*sparse), *width as f64];
        let (scalars, values) = ([&known[..], &self.0].concat(), weights.len());
        let columns = [weights, gradients].into_iter().chain(slots).map(|it| it.as_mut_ptr());
        let columns = Vec::from_iter(columns);
        // SAFETY: the kernel stays within the columns that it has described, and the host has
        // given each its length. It is compiled code in place of an interpreter of the graph.
        unsafe { run(scalars.as_ptr(), columns.as_ptr(), values, *width) }
    }
}

sateen_sdk::export_optimizer!(Traced);

/// Gives the kernel the functions for which WebAssembly has no instruction.
macro_rules! library {
    ($($name:ident: $function:expr),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(first: f64, second: f64) -> f64 {
            let function: fn(f64, f64) -> f64 = $function;
            function(first, second)
        }
    )*};
}

library!(
    sateen_power: f64::powf,
    sateen_fmod: |it, divisor| it % divisor,
    sateen_exp: |it, _| it.exp(),
    sateen_expm1: |it, _| it.exp_m1(),
    sateen_log: |it, _| it.ln(),
    sateen_log1p: |it, _| it.ln_1p(),
    sateen_tanh: |it, _| it.tanh(),
    sateen_cos: |it, _| it.cos()
);
