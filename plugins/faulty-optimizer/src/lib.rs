//! SGD with a rate of 1 that misbehaves from update number `at`, in the way that `fault` names.
//!
//! With `mark`, it misbehaves from the `at`-th call that has a gradient of that value instead.
//! It uses the WIT world directly, because the SDK rules some of these faults out. Its per-row
//! slot counts each row's updates.
#![cfg(target_family = "wasm")]

use std::cell::{Cell, RefCell};
use std::hint::black_box;

use exports::sateen::optimizer::optimizer::Guest;
use sateen::optimizer::host;
use sateen::optimizer::types::{Batch, Invalid, Parameter, Slot, SlotShape, Value};

wit_bindgen::generate!({ path: "../../wit/optimizer" });

thread_local! {
    static PLAN: RefCell<(String, u64)> = const { RefCell::new((String::new(), 0)) };
    /// With the calls that had it.
    static MARK: Cell<(f32, u64)> = const { Cell::new((0.0, 0)) };
}

struct Faulty;

impl Guest for Faulty {
    fn parameters() -> Vec<Parameter> {
        let parameter = |name: &str, default: Value| Parameter {
            name: name.into(),
            help: String::new(),
            default,
        };
        vec![
            parameter("fault", Value::Text("none".into())),
            parameter("at", Value::Integer(1)),
            parameter("mark", Value::Number(0.0)),
        ]
    }

    fn configure(values: Vec<Value>) -> Result<Vec<Slot>, Invalid> {
        let [Value::Text(fault), Value::Integer(at), Value::Number(mark)] = &values[..] else {
            unreachable!()
        };
        MARK.set((*mark as f32, 0));
        PLAN.set((fault.clone(), *at as u64));
        let slot = |initial: f32| Slot { name: "count".into(), shape: SlotShape::Row, initial };
        Ok(match fault.as_str() {
            "configure-loop" => spin(),
            "nan-slot-declared" => vec![slot(f32::NAN)],
            "twin-slots" => vec![slot(0.0), slot(0.0)],
            _ => vec![slot(0.0)],
        })
    }

    fn update(batch: Batch) {
        let mut weights: Vec<f32> =
            batch.weights.iter().zip(&batch.gradients).map(|(w, g)| w - g).collect();
        let mut counts: Vec<f32> = batch.slots[0].iter().map(|count| count + 1.0).collect();
        let (fault, at) = PLAN.with_borrow(Clone::clone);
        let (mark, calls) = MARK.get();
        MARK.set((mark, calls + u64::from(batch.gradients.contains(&mark))));
        let reached = if mark == 0.0 { batch.updates } else { MARK.get().1 };
        match if reached >= at { fault.as_str() } else { "none" } {
            "loop" => spin(),
            "allocate" => loop {
                black_box(Vec::<u8>::with_capacity(1 << 20).leak());
            },
            "recurse" => weights[0] = recurse(0) as f32,
            "trap" => give_up(),
            "nan" => *weights.last_mut().unwrap() = f32::NAN,
            "infinite-slot" => counts[0] = f32::INFINITY,
            "short" => weights.truncate(weights.len() - 1),
            "long" => counts.push(0.0),
            "no-slots" => return commit(&[&weights]),
            "no-commit" => return,
            "two-commits" => commit(&[&weights, &counts]),
            "trap-after-commit" => {
                commit(&[&weights, &counts]);
                give_up()
            }
            "stateful" => {
                MARK.set((mark, calls + 1));
                weights[0] += calls as f32;
            }
            "batch-wide" => weights[0] += batch.weights.len() as f32,
            "no-tail" => {
                let whole = weights.len() / 4 * 4;
                weights[whole..].copy_from_slice(&batch.weights[whole..]);
            }
            "chatter" => (0..10_000).for_each(|_| host::log(&"chatter ".repeat(1000))),
            _ => {}
        }
        commit(&[&weights, &counts]);
    }
}

fn commit(columns: &[&[f32]]) {
    let bits = columns.iter().map(|column| column.iter().map(|value| value.to_bits()).collect());
    host::commit(&bits.collect::<Vec<_>>());
}

#[inline(never)]
fn give_up() -> ! {
    host::log("giving up");
    std::arch::wasm32::unreachable()
}

fn spin() -> ! {
    loop {
        black_box(());
    }
}

#[inline(never)]
fn recurse(depth: u64) -> u64 {
    if depth == u64::MAX { 0 } else { black_box(recurse(depth + 1)) }
}

export!(Faulty);
