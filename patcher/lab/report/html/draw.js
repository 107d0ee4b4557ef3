for (const source of document.querySelectorAll("script.figure")) {
  const { data, layout } = JSON.parse(source.textContent);
  const config = { responsive: true, displaylogo: false, showSendToCloud: false };
  Plotly.newPlot(source.previousElementSibling, data, layout, config);
}
