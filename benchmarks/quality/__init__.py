"""How good the policies' and the tools' decisions are. Times are modelled."""
