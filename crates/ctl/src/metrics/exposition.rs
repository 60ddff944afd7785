//! Hands tables of metrics to Prometheus's encoder.

use std::fmt::{self, Display};

use brokerd_protocol::Histogram;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

use crate::report;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Labels(Vec<(&'static str, String)>);

impl Labels {
    pub fn of(name: &'static str, value: impl Display) -> Self {
        Self::default().and(name, value)
    }

    /// The format lets control characters pass, but people read this in terminals too.
    pub fn and(mut self, name: &'static str, value: impl Display) -> Self {
        self.0.push((name, report::escape(&value.to_string())));
        self
    }
}

/// A metric's name without its prefix, its help, and its value for a subject that has one.
///
/// The name says the rest: `_total` is a counter, and `_seconds` and `_units` are given in millionths.
pub type Family<T> = (&'static str, &'static str, fn(&T) -> Option<u64>);

/// Encodes each family, with a sample for each subject.
pub fn encode<T>(
    out: &mut DescriptorEncoder<'_>,
    families: &[Family<T>],
    subjects: &[(Labels, &T)],
) -> fmt::Result {
    for (name, help, value_of) in families {
        let mut samples =
            subjects.iter().filter_map(|(labels, subject)| Some((labels, value_of(subject)?)));
        encode_family(out, name, help, &mut samples)?;
    }
    Ok(())
}

/// Encodes a family of histograms, whose buckets are in seconds.
pub fn encode_histograms<'a>(
    out: &mut DescriptorEncoder<'_>,
    (name, help): (&str, &str),
    samples: impl Iterator<Item = (&'a Labels, &'a Histogram)>,
) -> fmt::Result {
    let mut family = out.encode_descriptor(name, help, None, MetricType::Histogram)?;
    for (Labels(labels), Histogram { counts, sum_us }) in samples {
        let bounds = Histogram::BOUNDS_US.iter().map(|&it| it as f64 / 1e6).chain([f64::INFINITY]);
        // Clients count at direct rings, and the encoder adds the counts up.
        let buckets: Vec<_> = bounds.zip(counts.map(|it| it.min(1 << 60))).collect();
        let (sum, count) = (*sum_us as f64 / 1e6, buckets.iter().map(|it| it.1).sum());
        family.encode_family(labels)?.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
    }
    Ok(())
}

fn encode_family(
    out: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    samples: &mut dyn Iterator<Item = (&Labels, u64)>,
) -> fmt::Result {
    // The encoder adds a counter's suffix itself.
    let (stem, kind) = match name.strip_suffix("_total") {
        Some(stem) => (stem, MetricType::Counter),
        None => (name, MetricType::Gauge),
    };
    let is_fine = name.ends_with("_seconds") || name.ends_with("_units");
    let mut family = out.encode_descriptor(stem, help, None, kind)?;
    for (Labels(labels), value) in samples {
        let mut sample = family.encode_family(labels)?;
        match kind {
            MetricType::Counter => sample.encode_counter::<NoLabelSet, _, u64>(&value, None),
            _ if is_fine => sample.encode_gauge(&(value as f64 / 1e6)),
            // A whole gauge is an `i64`, and a queue's bound may be larger.
            _ if value > i64::MAX as u64 => sample.encode_gauge(&(value as f64)),
            _ => sample.encode_gauge(&value),
        }?;
    }
    Ok(())
}
