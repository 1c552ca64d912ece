warehouse: warehouse
snapshot: ehr
tables:
  clinicians: {from: "ehr:clinicians"}
  patients: {from: "ehr:patients"}
  visits:
    from: "ehr:visits"
    cursor: updated_at
    lookback: 15 minutes
    screens:
      - {type: expect_column_values_to_not_be_null, column: started, action: halt}
      - {type: reference, column: patient_id, to: patients.id, action: suspend, retries: 3}
      - {type: expect_column_values_to_be_between, column: charge, min_value: 1, max_value: 500, severity: warning}
  diagnoses: {from: "ehr:diagnoses", capture: audit}
  payers: {from: incoming/payers.csv, key: payer_id, missing: delete}
  dim_patient:
    kind: scd
    from: "ehr:registrations"
    key: patient_id
    cursor: entry
    effective: applies_from
    reason: reason
    deleted: has_left
    type0: referred_by  # as first told
    type1: phone  # the present value everywhere
    type3: clinician_id  # the present value and the one before
    type6: payer_id  # history, and the present value beside it
    type4: {weight_kg: [60, 80, 100], smoker: null}  # in dim_patient_mini
    type5: true
    type7: true
    marts: [finance.]  # a conformed copy, in a schema of its own

  # The star. Its tables load in the order that they need each other.
  fact_visit:
    kind: fact
    from: "warehouse:visits"
    key: id
    at: started
    dimensions:
      patient_key: {table: dim_patient, on: patient_id}
      clinician_key: {table: dim_clinician, on: clinician_id}
      date_key: {table: dim_date, on: started}
      flags_key: dim_visit_flags
      diagnosis_group_key: {table: bridge_diagnosis, on: id}
  dim_clinician: {kind: scd, from: "warehouse:clinicians", key: id, type1: name}
  dim_date: {kind: date_dimension, start: 2026-01-01, end: 2026-12-31, fiscal_year_start: 10, holidays: US-MA}
  dim_visit_flags: {kind: junk_dimension, from: "warehouse:visits", columns: [kind, status]}
  dim_diagnosis:
    kind: static_dimension
    key: code
    rows:
      - {code: I10, condition: Hypertension}
      - {code: E11.9, condition: Type 2 diabetes}
      - {code: J06.9, condition: Upper respiratory infection}
      - {code: M54.50, condition: Low back pain}
      - {code: F41.1, condition: Anxiety}
      - {code: E78.5, condition: High cholesterol}
      - {code: Z00.00, condition: Check-up}
      - {code: K21.9, condition: Reflux}
      - {code: J45.909, condition: Asthma}
      - {code: R51.9, condition: Headache}
  bridge_diagnosis:
    kind: bridge
    from: "warehouse:diagnoses"
    owner: visit_id
    dimensions: {diagnosis_key: dim_diagnosis}
  cube_charges:
    kind: cube
    from: "warehouse:fact_visit"
    by: [clinician_key.specialty, patient_key.payer_id, date_key.iso_week]
    measures: {charges: sum(charge), visits: count(*)}
  finance.weekly_billing:
    kind: periodic_snapshot
    from: "warehouse:visits"
    by: patient_id
    at: started
    period: week
    measures: {charged: sum(charge), charged_to_date: running(charge)}
    dimensions: {patient_key: finance.dim_patient}
