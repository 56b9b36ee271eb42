//! `qfuse tune --plot`: the time of each configuration, as SVG.

use qfuse::tune::{Choice, Trial, Tuning};

const WIDTH: f64 = 1200.0;
const PANEL_HEIGHT: f64 = 260.0;
/// The edges of a panel's axes.
const LEFT: f64 = 80.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 58.0;
const BOTTOM: f64 = PANEL_HEIGHT - 44.0;
const TICKS: u32 = 4;
/// A colour for each template in a panel, chosen to be distinct with red-green colour blindness.
const COLOURS: [&str; 4] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"];

/// An SVG picture with a panel for each kernel of the selected candidate: the time of each configuration that
/// was tried, against its place in the device's ranking. A point's tooltip names its configuration.
pub fn svg(tuning: &Tuning) -> String {
    let (candidate, timing) = tuning.selected();
    let searched = timing.steps.iter().filter_map(|step| Some((step, candidate.trials.get(&step.problem)?)));
    let panel = |(index, (step, trials)): (usize, (_, &Vec<_>))| {
        format!(
            "<g transform=\"translate(0 {})\">\n{}</g>\n",
            index as f64 * PANEL_HEIGHT,
            panel(step, trials)
        )
    };
    let panels: Vec<_> = searched.enumerate().map(panel).collect();
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{}\" font-family=\"sans-serif\" \
             font-size=\"12\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
        panels.len().max(1) as f64 * PANEL_HEIGHT,
        panels.concat()
    )
}

fn panel(step: &Choice, trials: &[Trial]) -> String {
    let times = trials.iter().filter_map(|trial| trial.us);
    let (low, high) = (times.clone().fold(f64::MAX, f64::min) / 1.05, times.fold(0.0, f64::max) * 1.05);
    let y = |us: f64| BOTTOM - (BOTTOM - TOP) * (us / low).ln() / (high / low).ln();
    // Most trials are near the head of a long ranking, so this axis is logarithmic too.
    let places = trials.iter().map(|trial| trial.rank + 1).max().unwrap_or(0).max(2);
    let x = |place: usize| LEFT + 12.0 + (RIGHT - LEFT - 24.0) * (place as f64).ln() / (places as f64).ln();

    let mut parts = vec![
        text(LEFT, 20.0, "font-weight=\"bold\"", &step.problem),
        text(LEFT, 38.0, "", &format!("ringed: {}", step.config)),
        text(LEFT, BOTTOM + 34.0, "", "place in the device's ranking; crosses failed"),
    ];
    for us in (0..=TICKS).map(|tick| low * (high / low).powf(f64::from(tick) / f64::from(TICKS))) {
        parts.push(format!("<path d=\"M{LEFT} {:.1}H{RIGHT}\" stroke=\"#ddd\"/>", y(us)));
        parts.push(text(LEFT - 6.0, y(us) + 4.0, "text-anchor=\"end\"", &format!("{us:.2} us")));
    }
    for place in (0..=places.ilog2()).map(|power| 1 << power) {
        parts.push(text(x(place), BOTTOM + 16.0, "text-anchor=\"middle\"", &place.to_string()));
    }
    let mut templates: Vec<_> = trials.iter().map(|trial| trial.config.template()).collect();
    templates.sort_unstable();
    templates.dedup();
    for (index, (template, colour)) in templates.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let style = format!("text-anchor=\"end\" fill=\"{colour}\"");
        parts.push(text(RIGHT - 100.0 * index as f64, BOTTOM + 34.0, &style, &format!("● {template}")));
        for trial in trials.iter().filter(|trial| trial.config.template() == *template) {
            let (x, config) = (x(trial.rank + 1), escaped(&trial.config.to_string()));
            let Some(us) = trial.us else {
                let cross = format!("M{:.1} {}l8 8m0 -8l-8 8", x - 4.0, TOP - 12.0);
                parts.push(format!("<path d=\"{cross}\" stroke=\"{colour}\"><title>{config}</title></path>"));
                continue;
            };
            let look = if trial.config == step.config {
                "r=\"6\" stroke=\"black\" stroke-width=\"2\""
            } else {
                "r=\"3\""
            };
            parts.push(format!(
                "<circle cx=\"{x:.1}\" cy=\"{:.1}\" {look} fill=\"{colour}\"><title>{us:.2} us: {config}</title></circle>",
                y(us)
            ));
        }
    }
    parts.join("\n") + "\n"
}

fn text(x: f64, y: f64, attributes: &str, content: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{}</text>", escaped(content))
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
