shop:
  target: test
  outputs:
    test: &postgres
      type: postgres
      host: "{{ env_var('PGHOST') }}"
      port: "{{ env_var('PGPORT') | as_number }}"
      user: "{{ env_var('PGUSER') }}"
      password: "{{ env_var('PGPASSWORD') }}"
      dbname: "{{ env_var('PGDATABASE') }}"
      schema: marts
      threads: 4
    redshift:
      <<: *postgres
      type: redshift
      sslmode: disable
      query_group: models
