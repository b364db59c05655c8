//! What a benchmark found, as a table or as one JSON object.

use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;
use serde_json::{Value, json};

/// One contender's figure for each round.
#[derive(Clone)]
pub(crate) struct Series {
    pub(crate) name: &'static str,
    pub(crate) samples: Vec<f64>,
}

/// One variant of a benchmark.
#[derive(Default)]
pub(crate) struct Measurement {
    pub(crate) variant: String,
    pub(crate) ours: Vec<f64>,
    /// What ours is compared with. The one that it does worst against counts.
    pub(crate) baselines: Vec<Series>,
    /// Shown beside the baselines, and left out of the result.
    pub(crate) references: Vec<Series>,
    /// What the measuring itself costs in each round, if all the others include that.
    pub(crate) floor: Vec<f64>,
}

impl Measurement {
    /// Each round less its own floor, which keeps the machine's drift out.
    fn net(&self, samples: &[f64]) -> Vec<f64> {
        let floors = self.floor.iter().copied().chain(std::iter::repeat(0.0));
        samples.iter().zip(floors).map(|(sample, floor)| (sample - floor).max(0.0)).collect()
    }
}

/// Which figure of the rounds counts, and which way is better.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Score {
    /// The median; less is better.
    Cost,
    /// The median; more is better.
    Rate,
    /// This percentile; less is better.
    Tail(u8),
}

impl Score {
    fn of(self, samples: &[f64]) -> f64 {
        percentile(samples, if let Self::Tail(rank) = self { rank } else { 50 })
    }

    /// Above 1 if ours is better.
    fn ratio(self, ours: f64, other: f64) -> f64 {
        if self == Self::Rate { ours / other } else { other / ours }
    }

    /// The rounds in which ours is better. The machine's drift blurs medians, but hardly this.
    fn leads(self, ours: &[f64], other: &[f64]) -> usize {
        ours.iter().zip(other).filter(|&(&ours, &other)| self.ratio(ours, other) > 1.0).count()
    }
}

fn percentile(samples: &[f64], rank: u8) -> f64 {
    let place = (samples.len() * usize::from(rank)).div_ceil(100).saturating_sub(1);
    samples.iter().copied().sorted_by(f64::total_cmp).nth(place).unwrap_or(f64::NAN)
}

pub struct Outcome {
    pub(crate) name: &'static str,
    pub(crate) unit: &'static str,
    pub(crate) score: Score,
    pub(crate) measurements: Vec<Measurement>,
}

impl Outcome {
    /// The variant with the worst ratio or, with no baseline, the worst figure.
    pub fn json(&self) -> Value {
        let Self { name, unit, score, measurements } = self;
        let figure = |it: &Measurement, samples| score.of(&it.net(samples));
        let contests = measurements.iter().flat_map(|it| {
            it.baselines.iter().map(move |baseline| (figure(it, &it.ours), figure(it, &baseline.samples)))
        });
        let worst = contests.min_by(|a, b| score.ratio(a.0, a.1).total_cmp(&score.ratio(b.0, b.1)));
        if let Some((ours, baseline)) = worst {
            let ratio = score.ratio(ours, baseline);
            return json!({"name": name, "unit": unit, "ours": ours, "baseline": baseline, "ratio": ratio});
        }
        let figures = measurements.iter().map(|it| figure(it, &it.ours));
        let ours = figures.reduce(if *score == Score::Rate { f64::min } else { f64::max });
        json!({"name": name, "unit": unit, "ours": ours})
    }

    /// A row for each contender in each variant. Where there is a floor, also the figures before it is subtracted.
    pub fn table(&self) -> Table {
        let has_floor = self.measurements.iter().any(|it| !it.floor.is_empty());
        let mut header = vec![format!("{}, {}", self.name, self.unit), String::new()];
        header.extend(["median", "quartiles"].map(String::from));
        if let Score::Tail(rank) = self.score {
            header.push(format!("{rank}th percentile"));
        }
        header.extend(["ratio", "Mooring leads in"].map(String::from));
        if has_floor {
            header.extend(["with floor", "ratio with floor"].map(String::from));
        }
        let mut table = Table::new();
        table.load_preset(presets::ASCII_MARKDOWN).set_header(header);
        for it in &self.measurements {
            let ours = Series { name: "Mooring", samples: it.ours.clone() };
            for series in [&ours].into_iter().chain(&it.baselines).chain(&it.references) {
                table.add_row(self.row(it, series, has_floor));
            }
        }
        table.column_iter_mut().skip(2).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        table
    }

    fn row(&self, it: &Measurement, series: &Series, has_floor: bool) -> Vec<String> {
        let (score, net) = (self.score, it.net(&series.samples));
        // Our own row has no ratio. Nor has a baseline with the same samples, which may all be zero.
        let equals_ours = series.samples == it.ours;
        let ratio = |ours: &[f64], other: &[f64]| match equals_ours {
            true => String::new(),
            false => format!("{:.2}", score.ratio(score.of(ours), score.of(other))),
        };
        let [low, median, high] = [25, 50, 75].map(|rank| rounded(percentile(&net, rank)));
        let mut row = vec![it.variant.clone(), series.name.into(), median, format!("{low} to {high}")];
        if let Score::Tail(_) = score {
            row.push(rounded(score.of(&net)));
        }
        row.push(ratio(&it.net(&it.ours), &net));
        let (leads, rounds) = (score.leads(&it.ours, &series.samples), it.ours.len());
        row.push(if equals_ours { String::new() } else { format!("{leads} of {rounds}") });
        if has_floor {
            row.extend([rounded(score.of(&series.samples)), ratio(&it.ours, &series.samples)]);
        }
        row
    }
}

fn rounded(figure: f64) -> String {
    let decimals = usize::from(figure < 100.0) + usize::from(figure < 10.0);
    format!("{figure:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(score: Score, measurements: Vec<Measurement>) -> [Value; 3] {
        let json = Outcome { name: "n", unit: "u", score, measurements }.json();
        ["ours", "baseline", "ratio"].map(|key| json[key].clone())
    }

    fn series(samples: &[f64]) -> Series {
        Series { name: "other", samples: samples.into() }
    }

    #[test]
    fn the_worst_variant_counts_after_each_rounds_floor_is_subtracted() {
        let variant = |ours: [f64; 3]| Measurement {
            ours: ours.into(),
            baselines: vec![series(&[700.0, 800.0, 9000.0])],
            references: vec![series(&[101.0, 201.0, 101.0])],
            floor: vec![100.0, 200.0, 100.0],
            ..Measurement::default()
        };
        let measurements = vec![variant([200.0, 300.0, 200.0]), variant([400.0, 500.0, 150.0])];
        assert_eq!(summary(Score::Cost, measurements), [300.0, 600.0, 2.0]);
    }

    #[test]
    fn a_rate_is_compared_with_the_fastest_baseline() {
        let baselines = vec![series(&[4.0]), series(&[8.0])];
        let measurement = Measurement { ours: vec![10.0], baselines, ..Measurement::default() };
        assert_eq!(summary(Score::Rate, vec![measurement]), [10.0, 8.0, 1.25]);
    }

    #[test]
    fn a_lead_is_counted_round_by_round() {
        let (ours, other) = ([1.0, 10.0, 5.0, 9.0], [2.0, 11.0, 5.0, 3.0]);
        assert_eq!([Score::Cost, Score::Rate].map(|score| score.leads(&ours, &other)), [2, 1]);
    }

    #[test]
    fn a_tail_without_a_baseline_has_no_ratio() {
        let measurement = Measurement { ours: (1..=200).map(f64::from).collect(), ..Measurement::default() };
        assert_eq!(summary(Score::Tail(99), vec![measurement]), [json!(198.0), Value::Null, Value::Null]);
    }
}
