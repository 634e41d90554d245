//! Has the servers try an optimizer on real gradients, and tells how it did.

use std::time::Duration;

use sateen_fleet::PROBATION_STEPS;
use sateen_model::{ActivePlugin, Refusal};
use sateen_status::Event;
use sateen_wire::{Comparison, Order, Updates};

use super::Swaps;

/// The most parameters that the answer lists. The answer is stored, so it must stay short.
const LISTED_PARAMETERS: usize = 20;

impl Swaps {
    pub(crate) async fn shadow(
        &self,
        name: &str,
        candidate: ActivePlugin,
        limit: Duration,
    ) -> Result<String, Refusal> {
        let current = self.running(name);
        let head =
            format!("{candidate} ran in the shadow of {}, and stored nothing", current.plugin);
        let plugin = candidate.plugin.clone();
        let (optimizer, plugins) = (name.to_owned(), [current, candidate]);
        let shadow = Order::Shadow { optimizer, plugins, steps: PROBATION_STEPS, limit };
        let compare = async || {
            self.core.steady().await?;
            self.core
                .on_each_owner(async |server, _| {
                    server.order(self.core.tenure.epoch, &shadow).await
                })
                .await
        };
        let compared = self.core.retry(limit + self.core.stored.job.timeout, compare).await?;
        let all = merge(compared.into_iter().map(|(_, comparison)| comparison));
        let outcome = match &all.fault {
            Some(fault) => Err(Refusal::Failed(format!(
                "{head}\n{}faults: it faulted {fault}",
                describe(&all)
            ))),
            None if all.batches == 0 => Err(Refusal::Failed(format!(
                "`{name}` got no gradient to sample within {limit:?}; `--sample-for` allows longer"
            ))),
            None => Ok(format!("{head}\n{}faults: none", describe(&all))),
        };
        let result = outcome.clone().unwrap_or_else(|refusal| refusal.to_string());
        self.core.record(Event::ShadowRan { name: name.into(), plugin, result });
        outcome
    }
}

fn merge(of_servers: impl Iterator<Item = Comparison>) -> Comparison {
    let add = |[a, b]: [f64; 2], [c, d]: [f64; 2]| [a + c, b + d];
    let mut all = Comparison::default();
    for Comparison { batches, seconds, parameters, fault } in of_servers {
        (all.batches, all.seconds) = (all.batches + batches, add(all.seconds, seconds));
        all.fault = all.fault.or(fault);
        for (name, Updates { values, squares, products }) in parameters {
            let sums = all.parameters.entry(name).or_default();
            (sums.values, sums.products) = (sums.values + values, sums.products + products);
            sums.squares = add(sums.squares, squares);
        }
    }
    all
}

/// Describes a comparison, in lines that each end with a newline.
fn describe(Comparison { batches, seconds, parameters, .. }: &Comparison) -> String {
    let values: u64 = parameters.values().map(|updates| updates.values).sum();
    if values == 0 {
        return String::new();
    }
    let [current, candidate] = seconds.map(|seconds| seconds * 1e9 / values as f64);
    let mut text = format!(
        "sample: {batches} batches, of {values} values in all\n\
         speed: {candidate:.1} ns a value, against {current:.1}\n"
    );
    for (name, Updates { squares, products, .. }) in parameters.iter().take(LISTED_PARAMETERS) {
        let [old, new] = squares.map(f64::sqrt);
        let compared = match (old, new) {
            (0.0, 0.0) => "neither moves it".into(),
            (0.0, _) => "only the candidate moves it".into(),
            (_, 0.0) => "the candidate does not move it".into(),
            _ => {
                let (ratio, cosine) = (new / old, products / old / new);
                let is_plain = (1e-2..1e4).contains(&ratio);
                let ratio = if is_plain { format!("{ratio:.3}") } else { format!("{ratio:.2e}") };
                format!("{ratio} times the size, at a cosine of {cosine:.3}")
            }
        };
        text += &format!("updates of `{name}`: {compared}\n");
    }
    if let Some(more @ 1..) = parameters.len().checked_sub(LISTED_PARAMETERS) {
        text += &format!("and {more} more parameters\n");
    }
    text
}
