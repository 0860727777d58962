//! How far one set of measurements is from another, and how sure that is.
//!
//! Times vary in proportion to their size, so all of this works on logarithms, and gives ratios.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// A seed, and what it gave.
pub(super) type Sample = (u64, f64);

/// A ratio of geometric means, less one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Estimate {
    pub(super) change: f64,
    /// One sample on either side gives none.
    pub(super) interval: Option<[f64; 2]>,
}

/// A mean, the variance of that mean, and its degrees of freedom.
fn summary(values: impl Iterator<Item = f64> + Clone) -> (f64, f64, f64) {
    let count = values.clone().count() as f64;
    let mean = values.clone().sum::<f64>() / count;
    let squares: f64 = values.map(|value| (value - mean).powi(2)).sum();
    (mean, squares / (count - 1.0) / count, count - 1.0)
}

/// With the same seeds this is a paired t interval, in which the luck that they share cancels.
/// Otherwise it is Welch's. It misses the truth with a probability of `risk`.
pub(super) fn estimate(old: &[Sample], new: &[Sample], risk: f64) -> Estimate {
    let is_paired = old.iter().map(|old| old.0).eq(new.iter().map(|new| new.0));
    let (mean, variance, freedom) = if is_paired {
        summary(old.iter().zip(new).map(|(old, new)| (new.1 / old.1).ln()))
    } else {
        let [old, new] =
            [old, new].map(|samples| summary(samples.iter().map(|sample| sample.1.ln())));
        let freedom = (old.1 + new.1).powi(2) / (old.1.powi(2) / old.2 + new.1.powi(2) / new.2);
        (new.0 - old.0, old.1 + new.1, if old.1 + new.1 == 0.0 { old.2 + new.2 } else { freedom })
    };
    let spread = StudentsT::new(0.0, 1.0, freedom).ok().filter(|_| variance.is_finite());
    // Rounding must not pass for a difference between equal runs.
    let margin = spread.map(|t| (t.inverse_cdf(1.0 - risk / 2.0) * variance.sqrt()).max(1e-9));
    let interval = margin.map(|margin| [mean - margin, mean + margin].map(f64::exp_m1));
    Estimate { change: mean.exp_m1(), interval }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Student's sleep data (Biometrika, 1908), and the intervals that R's `t.test` gives for it.
    #[test]
    fn the_intervals_are_those_of_the_textbook_example() {
        let first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0];
        let second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4];
        let samples = |seed, hours: [f64; 10]| Vec::from_iter((seed..).zip(hours.map(f64::exp)));
        for (seed, published) in [(0, [0.7001142, 2.4598858]), (10, [-0.2054832, 3.3654832])] {
            let interval =
                estimate(&samples(0, first), &samples(seed, second), 0.05).interval.unwrap();
            assert!(
                (0..2).all(|end| (interval[end].ln_1p() - published[end]).abs() < 1e-6),
                "{interval:?}"
            );
        }
    }

    #[test]
    fn one_sample_gives_no_interval() {
        for new in [&[(1, 3.0)][..], &[(2, 3.0)], &[(1, 3.0), (2, 3.0)]] {
            let Estimate { change, interval } = estimate(&[(1, 2.0)], new, 0.05);
            assert!((change - 0.5).abs() < 1e-9 && interval.is_none());
        }
    }
}
