# A check on cars50-study, planned after its scores. Does the row without dominant units still lose at the rate that the others chose?
format: 1
extends: cars50-study
select: none
grid:
  - ffn.name: [consensus-no-dominant]
  - {method: [frozen]}
