//! A factorization machine (Rendle, 2010). Without factors, it is logistic regression.

use sateen_client::{Dense, Init, Job, Snapshot, Table};

use crate::Result;
use crate::examples::Examples;
use crate::score::{log_loss, probability};

const OPTIMIZER: &str = "default";
const FACTOR_INIT: Init = Init::Normal { std: 0.01 };

pub(crate) struct Model {
    bias: Dense,
    linear: Table,
    factors: Option<Table>,
}

/// The parameters that one batch uses, or their gradients: a row for each feature of the batch.
#[derive(Clone, Debug, Default)]
struct Rows {
    bias: f32,
    linear: Vec<f32>,
    factors: Vec<f32>,
    dim: usize,
}

impl Model {
    /// Whether the job has trained weights, and whether it has `factors` if they are asked for.
    pub(crate) fn stored(job: &Job, factors: Option<usize>) -> Result<(bool, bool)> {
        let has_weights = job.table("linear", 1, OPTIMIZER, Init::Zeros)?.rows()? > 0;
        let Some(dim) = factors.filter(|_| has_weights) else { return Ok((has_weights, true)) };
        Ok((true, job.table("factors", dim, OPTIMIZER, FACTOR_INIT)?.rows()? > 0))
    }

    pub(crate) fn declare(job: &Job, factors: Option<usize>) -> Result<Self> {
        Ok(Self {
            bias: job.dense("bias", &[1], &[0.0], OPTIMIZER)?,
            linear: job.table("linear", 1, OPTIMIZER, Init::Zeros)?,
            factors: factors
                .map(|dim| job.table("factors", dim, OPTIMIZER, FACTOR_INIT))
                .transpose()?,
        })
    }

    fn pull(&self, batch: &Examples) -> Result<Rows> {
        Ok(Rows {
            bias: self.bias.pull()?[0],
            linear: self.linear.pull(&batch.ids)?,
            factors: self
                .factors
                .as_ref()
                .map_or(Ok(Vec::new()), |table| table.pull(&batch.ids))?,
            dim: self.factors.as_ref().map_or(0, Table::dim),
        })
    }

    /// Each record's log-odds and label.
    pub(crate) fn predict(&self, batch: &Examples) -> Result<Vec<(f32, bool)>> {
        self.pull(batch).map(|rows| rows.predict(batch))
    }

    /// As [`Self::predict`], with a saved model.
    pub(crate) fn predict_from(
        saved: &Snapshot,
        has_factors: bool,
        batch: &Examples,
    ) -> Result<Vec<(f32, bool)>> {
        let (bias, linear) = (saved.dense("bias")?[0], saved.pull("linear", &batch.ids)?);
        let mut rows = Rows { bias, linear, ..Rows::default() };
        if has_factors {
            (rows.factors, rows.dim) = (saved.pull("factors", &batch.ids)?, saved.dim("factors")?);
        }
        Ok(rows.predict(batch))
    }

    /// Pushes the gradient of the batch's mean log loss, and returns the sum of its losses.
    pub(crate) fn learn(&self, batch: &Examples) -> Result<f64> {
        if batch.len() == 0 {
            return Ok(0.0);
        }
        let (loss, gradients) = self.pull(batch)?.gradients(batch);
        self.bias.push(&[gradients.bias])?;
        self.linear.push(&batch.ids, &gradients.linear)?;
        if let Some(factors) = &self.factors {
            factors.push(&batch.ids, &gradients.factors)?;
        }
        Ok(loss)
    }
}

impl Rows {
    fn predict(&self, batch: &Examples) -> Vec<(f32, bool)> {
        let mut sums = Vec::new();
        batch
            .records()
            .map(|(label, features)| (self.log_odds(batch, features, &mut sums), label))
            .collect()
    }

    fn factors_of(&self, feature: usize) -> &[f32] {
        &self.factors[feature * self.dim..][..self.dim]
    }

    /// Leaves the sum of the record's scaled factor vectors in `sums`.
    fn log_odds(
        &self,
        batch: &Examples,
        features: std::ops::Range<usize>,
        sums: &mut Vec<f32>,
    ) -> f32 {
        sums.clear();
        sums.resize(self.dim, 0.0);
        let mut log_odds = self.bias;
        for feature in features {
            let value = batch.values[feature];
            log_odds += self.linear[feature] * value;
            for (sum, factor) in sums.iter_mut().zip(self.factors_of(feature)) {
                // Pairs this feature with each one before it.
                log_odds += *sum * factor * value;
                *sum += factor * value;
            }
        }
        log_odds
    }

    fn gradients(&self, batch: &Examples) -> (f64, Self) {
        let (mut loss, mut gradients, mut sums) =
            (0.0, Self { dim: self.dim, ..Self::default() }, Vec::new());
        for (label, features) in batch.records() {
            let log_odds = self.log_odds(batch, features.clone(), &mut sums);
            loss += log_loss(log_odds, label);
            let error = (probability(log_odds) - f32::from(label)) / batch.len() as f32;
            gradients.bias += error;
            for feature in features {
                let value = batch.values[feature];
                gradients.linear.push(error * value);
                let others = sums
                    .iter()
                    .zip(self.factors_of(feature))
                    .map(|(sum, factor)| sum - factor * value);
                gradients.factors.extend(others.map(|others| error * value * others));
            }
        }
        (loss, gradients)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gradients_match_finite_differences() {
        let mut batch = Examples::default();
        for (values, label) in [(&[1.0, 0.5, -2.0][..], true), (&[1.5, 1.0], false)] {
            values.iter().for_each(|&value| batch.add_feature(0, value));
            batch.end_record(label);
        }
        let wave = |len: usize| (0..len).map(|i| (i as f32 * 1.7).sin() / 2.0).collect();
        let rows = Rows { bias: 0.3, linear: wave(5), factors: wave(10), dim: 2 };
        fn nth(rows: &mut Rows, place: usize) -> &mut f32 {
            [&mut rows.bias]
                .into_iter()
                .chain(&mut rows.linear)
                .chain(&mut rows.factors)
                .nth(place)
                .unwrap()
        }
        let (_, mut gradients) = rows.gradients(&batch);
        for place in 0..16 {
            let mean_loss = |nudge: f32| {
                let mut nudged = rows.clone();
                *nth(&mut nudged, place) += nudge;
                nudged.gradients(&batch).0 / 2.0
            };
            let slope = (mean_loss(0.01) - mean_loss(-0.01)) / 0.02;
            assert!(
                (slope - f64::from(*nth(&mut gradients, place))).abs() < 1e-4,
                "parameter {place}"
            );
        }
    }
}
