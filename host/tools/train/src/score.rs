//! Log loss and AUC. Predictions are log-odds, which stay distinct where probabilities round to 1.

use std::fmt;

pub(crate) fn probability(log_odds: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-log_odds))
}

pub(crate) fn log_loss(log_odds: f32, label: bool) -> f64 {
    let against = f64::from(if label { -log_odds } else { log_odds });
    against.max(0.0) + (-against.abs()).exp().ln_1p()
}

/// The chance that a positive record outranks a negative one, with a tie as half. `None` unless
/// there are both.
fn auc(predictions: &mut [(f32, bool)]) -> Option<f64> {
    predictions.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let (mut positives, mut negatives, mut wins) = (0.0, 0.0, 0.0);
    for tied in predictions.chunk_by(|a, b| a.0 == b.0) {
        let tied_positives = tied.iter().filter(|(_, label)| *label).count() as f64;
        let tied_negatives = tied.len() as f64 - tied_positives;
        wins += tied_positives * (negatives + tied_negatives / 2.0);
        positives += tied_positives;
        negatives += tied_negatives;
    }
    (positives * negatives > 0.0).then(|| wins / (positives * negatives))
}

/// How well predictions fit their labels.
pub(crate) struct Scores {
    pub(crate) auc: Option<f64>,
    pub(crate) log_loss: f64,
    records: usize,
}

impl Scores {
    pub(crate) fn of(mut predictions: Vec<(f32, bool)>) -> Self {
        let records = predictions.len();
        let losses = predictions.iter().map(|&(log_odds, label)| log_loss(log_odds, label));
        let log_loss = losses.sum::<f64>() / records as f64;
        Self { auc: auc(&mut predictions), log_loss, records }
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { log_loss, records, .. } = self;
        match self.auc {
            Some(auc) => write!(f, "AUC {auc:.4}, log loss {log_loss:.4}, on {records} records"),
            None => write!(
                f,
                "log loss {log_loss:.4}; no AUC, because all {records} records have the same label"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auc_counts_pairs_and_halves_ties() {
        let mut predictions = [(0.8, true), (0.1, false), (0.4, false), (0.4, true), (0.3, true)];
        assert_eq!(auc(&mut predictions), Some(4.5 / 6.0));
        assert_eq!(auc(&mut [(0.1, true)]), None);
    }

    #[test]
    fn log_loss_stays_finite_far_out() {
        assert!((log_loss(0.0, true) - 2f64.ln()).abs() < 1e-12);
        assert_eq!((log_loss(1000.0, false), log_loss(1000.0, true)), (1000.0, 0.0));
    }
}
